// Estimates a plan's time, by which dispatch ranks the Hopper GEMM operators.
#pragma once

#include "core/operator.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// What an SM takes for one k-block. The plan's order need not be set yet.
double k_block_microseconds(const Plan& plan, const GemmProblem& problem);

/// Estimated microseconds.
double cost(const Plan& plan, const GemmProblem& problem, const Target& target);

}  // namespace tilewright::cuda::hopper_gemm
