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

}  // namespace tilewright::cuda
