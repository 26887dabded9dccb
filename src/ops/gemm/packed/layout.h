// Packed 4-bit weights as kernels address them. docs/kernels/weights.md draws the layout.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "tilewright/packed_weights.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A row of codes is made of whole chunks, each of four 32-bit words.
inline constexpr int kChunkCodes = 32;
inline constexpr int kChunkWords = 4;
inline constexpr int kWordCodes = kChunkCodes / kChunkWords;

/// What int4 subtracts from its codes if it has no zeros.
inline constexpr int kUsualZero = 8;

TW_HOST_DEVICE constexpr int packed_row_bytes(int k) { return round_up(k, kChunkCodes) / 2; }

/// The k that a nibble holds, by its word in the row. A word has all that one thread gives to two
/// MMAs along K, and `(word >> 4 * j) & 0x000F000F` is a pair (k, k + 1) in a register's halves.
TW_HOST_DEVICE constexpr int k_of_nibble(int word, int nibble) {
  return (word / kChunkWords * kChunkCodes) + (2 * (word % kChunkWords)) + (8 * (nibble % 4)) +
         (nibble / 4);
}

/// All of a packed b but its codes.
struct Packing {
  /// The group shift where a row is one group: every k is below 2^30.
  static constexpr int kWholeRow = 30;

  const void* scales = nullptr;         ///< By (batch, group, column). Columns are contiguous.
  const std::uint8_t* zeros = nullptr;  ///< With the scales' strides. Null if there are none.
  const float* global_scale = nullptr;  ///< By (batch, column). Null if there is none.
  const std::int32_t* order = nullptr;  ///< By (batch, k): a's column for it. Null if that is k.
  std::int64_t scale_batch = 0, scale_group = 0, global_batch = 0, order_batch = 0;  ///< Strides.
  bool global_by_column = false;
  std::uint8_t group_shift = kWholeRow;  ///< k's group is k >> group_shift.
  WeightFormat format = WeightFormat::kInt4;
  DType scale_dtype = DType::kFloat32;  ///< Any float type, e8m0 included.

  /// Of a scale, and of its zero.
  [[nodiscard]] TW_HOST_DEVICE std::int64_t offset(int batch, int group, int column) const {
    return (batch * scale_batch) + (group * scale_group) + column;
  }
  [[nodiscard]] TW_HOST_DEVICE float global_scale_of(int batch, int column) const {
    if (global_scale == nullptr) return 1.0F;
    return global_scale[(batch * global_batch) + (global_by_column ? column : 0)];
  }
  /// Nobody has checked the order's values, so they are kept within a's `depth` columns.
  [[nodiscard]] TW_HOST_DEVICE int column_of_a(int batch, int k, int depth) const {
    return order == nullptr ? k : clamp(order[(batch * order_batch) + k], 0, depth - 1);
  }
  [[nodiscard]] TW_HOST_DEVICE bool varies_with_batch() const {
    return scale_batch != 0 || global_batch != 0 || order_batch != 0;
  }
};

}  // namespace tilewright
