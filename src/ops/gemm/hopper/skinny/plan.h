// What the host decides about a skinny GEMM: whether it can run, how it is cut up, and its cost.
#pragma once

#include <string_view>

#include "core/operator.h"
#include "cuda/runtime.h"
#include "ops/gemm/hopper/skinny/params.h"

namespace tilewright::cuda::skinny_gemm {

/// How many matrices a and b hold, if a Policy chooses among them, and what it needs for that.
struct Operands {
  int a_matrices = 1, b_matrices = 1;
  int segments = 1;  ///< Of a row of a, each `k` long and side by side.
  int policy_bytes = 0;
};

/// An empty view, or the reason why the kernel cannot take these types and layouts.
std::string_view layout_refusal(const GemmProblem& problem, const Operands& operands = {});

/// An empty view, or the reason why the GEMM cannot be cut into tiles of this shape.
std::string_view size_refusal(Shape shape, const GemmProblem& problem, const Target& target,
                              const Operands& operands = {});

/// The shape that is quickest in a chain of launches.
Shape usual_shape(const GemmProblem& problem, const Target& target, const Operands& operands = {});

Plan make_plan(Shape shape, const GemmProblem& problem, const Target& target,
               const Operands& operands = {});

/// Microseconds, on the scale of hopper/cost.h.
double cost(const Plan& plan, const GemmProblem& problem, const Target& target);

Params make_params(const Plan& plan, const GemmProblem& problem, const Operands& operands = {});

LaunchShape launch_shape(const Plan& plan, const GemmProblem& problem);

}  // namespace tilewright::cuda::skinny_gemm
