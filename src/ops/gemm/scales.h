// The shapes that a GEMM's scales may have.
#pragma once

#include <array>

#include "core/argument.h"
#include "ops/gemm/problem.h"

namespace tilewright {

inline constexpr std::array kScaleTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat8E8M0};

/// The scale blocks that cover so many values.
constexpr int scale_blocks(int extent) { return ceil_div(extent, kScaleBlock); }

/// Adds the scales to a problem that has its sizes and operands. Plain numbers go into its alpha.
void add_scales(GemmProblem& problem, const Call& call, const Scale& a_scale, const Scale& b_scale,
                double alpha);

/// Describes a tensor of b's block scales, by (batch, scale block along K, scale block along N).
OperandScale block_scales(const Matrix& scales);

}  // namespace tilewright
