// The Hopper GEMM operators that can be chosen, and what each supports.
#pragma once

#include <string_view>
#include <vector>

#include "core/operator.h"
#include "ops/gemm/hopper/config.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// One for each operator. Where two come to the same plan, the simpler comes first.
std::vector<Shape> shapes();

/// An empty view, or the reason why the shape cannot run the problem.
std::string_view refusal(const Shape& shape, const GemmProblem& problem, const Target& target);

/// The problem as the plan and the kernel see it: transposed under swap-AB, and with any global
/// scale as its b_scale.
GemmProblem as_computed(const Shape& shape, GemmProblem problem);

/// The output's rows are contiguous, and start at multiples of 16 bytes.
bool has_aligned_output(const GemmProblem& problem);
/// TmaStore can write the output.
bool has_tma_output(const GemmProblem& problem);
/// GateStore can.
bool gates_in_registers(const GemmProblem& problem);

/// The kernel that runs it.
Config config_for(const Shape& shape, const GemmProblem& problem);

}  // namespace tilewright::cuda::hopper_gemm
