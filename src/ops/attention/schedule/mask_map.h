// Which KV blocks of a tile a mask hides wholly, and which it leaves alone. The keys are cut into
// at most 64 equal stretches, and each has a bit. Pure arithmetic, tested on the host.
#pragma once

#include <cstdint>

#include "core/bits.h"
#include "ops/attention/schedule/tiling.h"

namespace tilewright::cuda::schedule {

/// A stretch has 2^shift keys, which are whole KV blocks.
TW_HOST_DEVICE constexpr int stretch_shift(int keys) {
  int shift = 7;
  while (keys > std::int64_t{64} << shift) ++shift;
  return shift;
}

/// Of one row, or of several.
struct alignas(16) Stretches {
  std::uint64_t seen = 0;     ///< Has a key that is not hidden.
  std::uint64_t touched = 0;  ///< Has a key that is hidden or biased.

  TW_HOST_DEVICE void add(const Stretches& other) {
    seen |= other.seen;
    touched |= other.touched;
  }
};

/// A KV block counts as in the stretch of its first key. By default nothing is known.
class MaskMap {
 public:
  MaskMap() = default;

  /// Takes the hidden KV blocks out of the tile's count. Its first and last always stay.
  TW_HOST_DEVICE MaskMap(Stretches of_rows, int shift, int block_keys, Tile& tile) : shift_(shift) {
    if (tile.first_key % block_keys != 0) {  // A KV block may then reach into the next stretch.
      of_rows.add({.seen = of_rows.seen >> 1, .touched = of_rows.touched >> 1});
    }
    const int last_key = tile.first_key + ((tile.kv_blocks - 1) * block_keys);
    const std::uint64_t above_first = ~std::uint64_t{1} << (tile.first_key >> shift);
    const std::uint64_t below_last = (std::uint64_t{1} << (last_key >> shift)) - 1;
    skipped_ = ~of_rows.seen & above_first & below_last;
    touched_ = of_rows.touched;
    skipped_keys_ = count_ones(skipped_) << shift;
    tile.kv_blocks -= skipped_keys_ / block_keys;
  }

  [[nodiscard]] TW_HOST_DEVICE int skipped_keys() const { return skipped_keys_; }

  /// For a walk from the top down: the KV block that starts at `key`, or the next that is not
  /// skipped.
  [[nodiscard]] TW_HOST_DEVICE int at_or_below(int key) const {
    return key - (leading_zeros(~(skipped_ << (63 - (key >> shift_)))) << shift_);
  }

  [[nodiscard]] TW_HOST_DEVICE bool touches(int key) const {
    return (touched_ >> (key >> shift_) & 1) != 0;
  }

 private:
  std::uint64_t skipped_ = 0, touched_ = ~std::uint64_t{0};
  int shift_ = stretch_shift(kMaxLength), skipped_keys_ = 0;
};

}  // namespace tilewright::cuda::schedule
