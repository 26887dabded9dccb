// Reads a cache of shared keys, and the tensors that index it, on a GPU.
#pragma once

#include <cstdint>

#include "core/indices.h"
#include "cuda/tile/chunk.cuh"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright::cuda {

/// An entry of an index tensor that is still on its way. Indices::at() would wait for it at once,
/// to extend its sign.
class PendingIndex {
 public:
  PendingIndex() = default;
  TW_DEVICE PendingIndex(const Indices& indices, std::int64_t row, std::int64_t column) {
    const std::int64_t offset = (row * indices.row) + (column * indices.column);
    const auto* words = static_cast<const std::int32_t*>(indices.data);
    low_ = words[indices.wide ? 2 * offset : offset];
    high_ = words[indices.wide ? (2 * offset) + 1 : offset];
  }

  /// Negative if the entry is, and at least kMaxLength if it is too large for an int.
  [[nodiscard]] TW_DEVICE int value(const Indices& indices) const {
    if (high_ < 0) return -1;
    return indices.wide && (high_ > 0 || low_ < 0) ? kMaxLength : low_;
  }

 private:
  std::int32_t low_ = -1, high_ = -1;
};

TW_DEVICE float e8m0_to_float(std::uint32_t byte) {
  return __uint_as_float((byte << 23) | (byte == 0 || byte == 255 ? 1U << 22 : 0));
}

TW_DEVICE float e4m3_to_float(std::uint32_t byte) {
  return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<std::uint8_t>(byte), __NV_E4M3));
}

/// As load_float(), for e4m3 too.
TW_DEVICE float load_value(const Strided& tensor, std::int64_t offset) {
  if (tensor.dtype != DType::kFloat8E4M3) return load_float(tensor, offset);
  return e4m3_to_float(static_cast<const std::uint8_t*>(tensor.data)[offset]);
}

/// The true value of one dim of a key, at any strides and alignment.
TW_DEVICE float load_key_value(const KeyCache& cache, Place place, int d) {
  if (cache.is_plain()) return load_value(cache.tensor, cache.offset(place, d));
  const auto word_at = [&](std::int64_t at, int bytes) {
    std::uint32_t word = 0;
    TW_NO_UNROLL for (int i = 0; i < bytes; ++i) {
      word |= static_cast<std::uint32_t>(cache.byte_at(place.page, at + i)) << (8 * i);
    }
    return word;
  };
  const KeyFormat format = format_of(cache.layout);
  if (d >= format.coded) {
    return __uint_as_float(word_at(format.tail_at(place.row) + (2 * (d - format.coded)), 2) << 16);
  }
  const std::uint32_t scale = word_at(
      format.scales_at(place.row, cache.page_size.value()) + (d / format.group * format.scale_size),
      format.scale_size);
  return e4m3_to_float(word_at(format.codes_at(place.row) + d, 1)) *
         (format.scale_size == 1 ? e8m0_to_float(scale) : __uint_as_float(scale));
}

}  // namespace tilewright::cuda
