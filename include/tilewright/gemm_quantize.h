// A product whose output feeds an fp8 product. docs/api.md states the rules that all calls share.
#pragma once

#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/gemm.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// quantize(gemm(a, b)), to e4m3 in blocks of 1 x 128. The fields mean what they do in those calls.
/// Between the two, values have a's type, or bf16 if a has 8 bits.
struct GemmQuantizeArguments {
  TensorView a;                    ///< [M,K]
  TensorView b;                    ///< [K,N]
  TensorView out;                  ///< [M,N] in e4m3, or half as wide if it is gated.
  TensorView scale;                ///< fp32, with a value for each 128 in a row of out.
  std::optional<TensorView> bias;  ///< [N] or [M,1]
  Activation activation = Activation::kNone;
  Scale a_scale = 1.0F;
  Scale b_scale = 1.0F;
  bool gated = false;
};

TILEWRIGHT_API void gemm_quantize(const GemmQuantizeArguments& arguments,
                                  const Context& context = {});

}  // namespace tilewright
