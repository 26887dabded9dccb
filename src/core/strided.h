// Tensors and scales as kernels address them. They are plain data, with no sizes: a problem has
// those.
#pragma once

#include <cstdint>
#include <utility>

#include "core/host_device.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A tensor as (batch, head, row, column), with strides in elements. The stride of a dimension
/// that is absent or broadcast, or has one element, is 0; a lone column's is 1. In a paged cache,
/// `batch` counts pages.
struct Strided {
  void* data = nullptr;  ///< Null if the tensor was not given.
  std::int64_t batch = 0, head = 0, row = 0, column = 1;
  DType dtype = DType::kFloat32;

  [[nodiscard]] TW_HOST_DEVICE std::int64_t offset(std::int64_t b, std::int64_t h,
                                                   std::int64_t r = 0, std::int64_t c = 0) const {
    return (b * batch) + (h * head) + (r * row) + (c * column);
  }
};

/// A quantisation scale: one number, or fp32 values by request and KV head.
struct HeadScale {
  const float* data = nullptr;
  std::int64_t batch = 0, head = 0;
  float value = 1.0F;

  [[nodiscard]] TW_HOST_DEVICE float at(int request, int kv_head) const {
    return data != nullptr ? data[(request * batch) + (kv_head * head)] : value;
  }
  [[nodiscard]] TW_HOST_DEVICE bool is_one() const { return data == nullptr && value == 1.0F; }
};

/// The side of a block of fp8 values that share one scale.
inline constexpr int kScaleBlock = 128;
/// The other side that such a block may have: see Feature::kSmallScaleBlocks.
inline constexpr int kSmallScaleBlock = 32;

/// A tensor as (batch, row, column), with strides in elements. The stride of a dimension that is
/// absent or broadcast, or has one element, is 0.
struct Matrix {
  void* data = nullptr;  ///< Null if the tensor was not given.
  std::int64_t batch = 0, row = 0, column = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] TW_HOST_DEVICE std::int64_t offset(std::int64_t b, std::int64_t r,
                                                   std::int64_t c) const {
    return (b * batch) + (r * row) + (c * column);
  }
};

inline Matrix transposed(Matrix matrix) {
  std::swap(matrix.row, matrix.column);
  return matrix;
}

}  // namespace tilewright
