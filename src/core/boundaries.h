// Index tensors that cut rows into segments: `cu_seqlens`, and a grouped GEMM's offsets.
//
// A GPU cannot raise an error without making the host wait. So its kernels find the boundaries that
// cannot be right, give the rows around those NaN, and compute the other segments as usual.
#pragma once

#include <cstdint>
#include <limits>

#include "core/host_device.h"
#include "core/indices.h"

namespace tilewright {

/// The boundaries from `first` to `last`, which include all that cannot be trusted.
struct Damage {
  int first = std::numeric_limits<int>::max();
  int last = -1;

  [[nodiscard]] TW_HOST_DEVICE bool exists() const { return first <= last; }

  /// Whether the segment begins or ends at one of them.
  [[nodiscard]] TW_HOST_DEVICE bool touches(int segment) const {
    return first <= segment && segment <= last + 1;
  }

  friend TW_HOST_DEVICE Damage operator|(Damage a, Damage b) {
    return {.first = min(a.first, b.first), .last = max(a.last, b.last)};
  }
};

/// `count` boundaries make `count + 1` segments: segment s ends at boundary s, and the last one at
/// `rows`.
struct Boundaries {
  Indices values;
  int count = 0;
  int rows = 0;

  /// Where a segment ends, which is always within the rows. The first segment that the damage
  /// touches takes the rows of all of them.
  [[nodiscard]] TW_HOST_DEVICE int end_of(int segment, Damage damage = {}) const {
    if (damage.touches(segment)) segment = damage.last + 1;
    if (segment >= count) return rows;
    return segment < 0 ? 0 : values.clamped(segment, 0, rows);
  }

  [[nodiscard]] TW_HOST_DEVICE Range rows_of(int segment, Damage damage = {}) const {
    return {.begin = end_of(segment - 1, damage), .end = end_of(segment, damage)};
  }

  /// For values in host memory. Throws InvalidArgument at the first wrong one.
  void check(const char* name, const char* tensor) const;

  /// Looks at every `step`-th boundary. One outside the rows is wrong. Of two that fall, either is.
  [[nodiscard]] TW_HOST_DEVICE Damage inspect(int first, int step) const {
    const auto is_inside = [&](std::int64_t value) { return value >= 0 && value <= rows; };
    Damage damage;
    TW_NO_UNROLL for (int i = first; i < count; i += step) {
      const std::int64_t own = values.at(i);
      const std::int64_t next = values.at(min(i + 1, count - 1));
      if (!is_inside(own)) {
        damage = damage | Damage{.first = i, .last = i};
      } else if (next < own && is_inside(next)) {
        damage = damage | Damage{.first = i, .last = i + 1};
      }
    }
    return damage;
  }

  /// One wrong value casts doubt on at most two boundaries, and the segments on either side of
  /// those do not overlap. Anything worse leaves none to be trusted.
  [[nodiscard]] TW_HOST_DEVICE Damage spread(Damage damage) const {
    const bool is_local =
        damage.last - damage.first <= 1 && end_of(damage.first - 1) <= end_of(damage.last + 1);
    return is_local || count == 0 ? damage : Damage{.first = 0, .last = count - 1};
  }
};

/// Marks a result as wrong: every bit but the sign, for as many values as fill 32 bits. That is NaN
/// in each float type, and the largest int32.
TW_HOST_DEVICE constexpr std::uint32_t nan_bits(int value_bytes) {
  if (value_bytes == 1) return 0x7F7F7F7FU;
  return value_bytes == 2 ? 0x7FFF7FFFU : 0x7FFFFFFFU;
}

}  // namespace tilewright
