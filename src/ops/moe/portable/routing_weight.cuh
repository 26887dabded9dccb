// Reads the weight that a router gave one of a token's experts.
#pragma once

#include <cstdint>

#include "core/strided.h"
#include "cuda/tile/chunk.cuh"

namespace tilewright::cuda {

/// With no weights, it is 1.
TW_DEVICE float weight_of(const Matrix& weights, std::int64_t token, int k) {
  if (weights.data == nullptr) return 1.0F;
  const std::int64_t offset = weights.offset(0, token, k);
  if (weights.dtype == DType::kFloat8E4M3) {
    return static_cast<float>(static_cast<const Float8E4M3*>(weights.data)[offset]);
  }
  if (weights.dtype == DType::kFloat8E5M2) {
    return static_cast<float>(static_cast<const Float8E5M2*>(weights.data)[offset]);
  }
  return load_float(weights, offset);
}

/// Those from `first` on. The usual types are told apart once, so that their loads overlap.
template <int Count>
TW_DEVICE void load_weights(float (&values)[Count], const Matrix& weights, std::int64_t token,
                            int first, int top_k) {
  const auto load = [&](auto one) {
    TW_UNROLL for (int i = 0; i < Count; ++i) values[i] = one(min(first + i, top_k - 1));
  };
  const auto load_from = [&](const auto* data) {
    load([&](int k) { return static_cast<float>(data[weights.offset(0, token, k)]); });
  };
  if (weights.data != nullptr && weights.dtype == DType::kFloat32) {
    load_from(static_cast<const float*>(weights.data));
  } else if (weights.data != nullptr && weights.dtype == DType::kBFloat16) {
    load_from(static_cast<const BFloat16*>(weights.data));
  } else {
    load([&](int k) { return weight_of(weights, token, k); });
  }
}

}  // namespace tilewright::cuda
