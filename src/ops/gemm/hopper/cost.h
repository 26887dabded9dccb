#pragma once

#include "core/operator.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// What an SM takes for one block of K. The plan needs no order yet.
double block_microseconds(const Plan& plan, const GemmProblem& problem);

/// Estimated microseconds.
double cost(const Plan& plan, const GemmProblem& problem, const Target& target);

}  // namespace tilewright::cuda::hopper_gemm
