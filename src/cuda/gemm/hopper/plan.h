// The host's arithmetic for one operator: what it supports, how it cuts the work, and at what cost.
#pragma once

#include <string_view>
#include <vector>

#include "core/gemm_problem.h"
#include "core/operator.h"
#include "cuda/gemm/hopper/params.h"

namespace tilewright::cuda::hopper_gemm {

/// One for each operator.
std::vector<Shape> shapes();

Config config_for(const Shape& shape, const GemmProblem& problem);

/// An empty view, or the reason why the shape cannot run the problem.
std::string_view refusal(const Shape& shape, const GemmProblem& problem, const Target& target);

/// For a problem that the shape supports.
Plan make_plan(const Shape& shape, const GemmProblem& problem, const Target& target);

/// What an SM takes for one block of K. The plan needs no order yet.
double dense_block_microseconds(const Plan& plan, const GemmProblem& problem);

/// Estimated microseconds.
double cost(const Plan& plan, const GemmProblem& problem);

}  // namespace tilewright::cuda::hopper_gemm
