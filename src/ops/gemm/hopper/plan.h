// Turns an operator's Shape and a problem into a launch: tiles, boxes, stages and epilogue.
#pragma once

#include "core/operator.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// Cuts up a problem that the shape supports, and lays out its shared memory.
Plan make_plan(Shape shape, const GemmProblem& problem, const Target& target);

}  // namespace tilewright::cuda::hopper_gemm
