// The shapes that a GEMM's scales may have.
#pragma once

#include <array>

#include "core/argument.h"
#include "ops/gemm/problem.h"

namespace tilewright {

inline constexpr std::array kScaleTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat8E8M0};

/// The scale blocks that cover so many values.
constexpr int scale_blocks(int extent, int side = kScaleBlock) { return ceil_div(extent, side); }

/// The side of the square blocks that cut `rows` x `columns` values into `down` x `across`, or 0.
/// Both sides fit only what lies within one block of 32, where they mean the same.
constexpr int block_side(int rows, int columns, int down, int across) {
  for (const int side : {kScaleBlock, kSmallScaleBlock}) {
    if (scale_blocks(rows, side) == down && scale_blocks(columns, side) == across) return side;
  }
  return 0;
}

/// Adds the scales to a problem that has its sizes and operands. Plain numbers go into its alpha.
void add_scales(GemmProblem& problem, const Call& call, const Scale& a_scale, const Scale& b_scale,
                double alpha);

/// Describes a tensor of b's scales, by (batch, along K, along N). A `side` of 1 is by column.
OperandScale block_scales(const Matrix& scales, int side);

}  // namespace tilewright
