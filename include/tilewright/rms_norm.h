// RMS normalisation, with an optional residual. docs/api.md states the rules that all calls share.
#pragma once

#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out = x * rsqrt(mean(x^2) + eps) * (weight + weight_offset), over the last dimension, in fp32.
/// Each tensor is fp16, bf16 or fp32.
struct RmsNormArguments {
  TensorView x;                      ///< [T,H] or [T,heads,D]
  std::optional<TensorView> weight;  ///< [H] or [D]. Without it, rows are only normalised.
  TensorView out;                    ///< x's shape.
  /// x's shape. x is added to it in place, and that sum, as it is stored, is what is normalised.
  std::optional<TensorView> residual;
  double eps = 1e-6;
  double weight_offset = 0.0;  ///< 1 in Gemma.
};

TILEWRIGHT_API void rms_norm(const RmsNormArguments& arguments, const Context& context = {});

}  // namespace tilewright
