// Rotary position embedding. docs/api.md states the rules that all calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Turns pairs of dims of q and k in place, in fp32: (a, b) becomes (a cos - b sin, b cos + a sin).
struct RopeArguments {
  TensorView q;                 ///< [T,H,D], in fp16, bf16 or fp32.
  std::optional<TensorView> k;  ///< [T,Hkv,D], in q's type.
  TensorView positions;         ///< [T]: each token's row of `cos_sin`.
  TensorView cos_sin;           ///< [P,R]. A row is R/2 cosines, then R/2 sines.
  bool interleaved = false;     ///< Pairs dim 2i with 2i + 1, in place of i with i + R/2.
  std::int64_t offset = 0;      ///< The first of the R dims that turn.
};

TILEWRIGHT_API void rope(const RopeArguments& arguments, const Context& context = {});

}  // namespace tilewright
