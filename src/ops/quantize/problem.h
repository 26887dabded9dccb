// A validated rounding to fp8, as plain data for every back end.
#pragma once

#include "core/operator.h"
#include "core/strided.h"
#include "ops/rms_norm/problem.h"

namespace tilewright {

/// In fp32: scale = max|x| / the type's largest value, over the scale block's finite values, but at
/// least the smallest normal float; out = x / scale, rounded to nearest. Infinities become NaN.
struct QuantizeProblem {
  int batch = 1, rows = 0, columns = 0;
  int block_rows = 1, block_columns = 1;  ///< 1, 32, 128, or the whole extent.

  Matrix x;      ///< fp16, bf16 or fp32.
  Matrix out;    ///< e4m3 or e5m2.
  Matrix scale;  ///< fp32, with one value for each scale block.
  RowNorm norm;  ///< Of x's rows, which it rounds to x's type.
};

inline Features features_of(const QuantizeProblem& p) {
  const auto is_small = [](int side, int extent) {
    return side == kSmallScaleBlock && extent > side;
  };
  return is_small(p.block_rows, p.rows) || is_small(p.block_columns, p.columns) ? kSmallScaleBlocks
                                                                                : 0;
}

}  // namespace tilewright
