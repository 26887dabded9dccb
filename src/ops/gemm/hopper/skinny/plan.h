// What the host decides about a skinny GEMM: whether it can run, how it is cut up, and its cost.
#pragma once

#include <array>
#include <string_view>

#include "core/operator.h"
#include "cuda/runtime.h"
#include "ops/gemm/hopper/skinny/params.h"

namespace tilewright::cuda::skinny_gemm {

/// Where two cost the same, the simpler comes first.
inline constexpr std::array<Shape, 8> kShapes{
    {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}, {1, 8}, {2, 8}}};

/// How many matrices a and b hold, if a Policy chooses among them, and what it needs for that.
struct Operands {
  int a_matrices = 1, b_matrices = 1;
  int segments = 1;  ///< Of a row of a, each `k` long and side by side.
  int policy_bytes = 0;
};

/// An empty view, or the reason why the kernel cannot take these types and layouts.
std::string_view layout_refusal(const GemmProblem& problem, const Operands& operands = {});

/// Whether each split of the shape would have work.
bool has_work_for(const Shape& shape, const GemmProblem& problem, const Operands& operands = {});

Plan make_plan(const Shape& shape, const GemmProblem& problem, const Target& target,
               const Operands& operands = {});

/// Microseconds, on the scale of hopper/cost.h.
double cost(const Plan& plan, const GemmProblem& problem, const Target& target);

Params make_params(const Plan& plan, const GemmProblem& problem, const Operands& operands = {});

LaunchShape launch_shape(const Plan& plan);

}  // namespace tilewright::cuda::skinny_gemm
