// Tiles of 16 rows that a warp holds in registers. mma.sync and wgmma lay them out alike:
//
//             columns  0 1   2 3   4 5   6 7 | 8 9   ...
//     row 0, and 8     lane0 lane1 lane2 lane3 | lane0 ...
//     row 1, and 9     lane4 lane5 lane6 lane7 | lane4 ...
//
// So a thread has a part of two rows, which we call its halves, and four lanes share each row.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

TW_HOST_DEVICE constexpr int fragment_row(int lane, int half) { return (lane / 4) + (8 * half); }

/// The column of a thread's i-th value in either of its rows.
TW_HOST_DEVICE constexpr int fragment_column(int lane, int i) {
  return (i / 2 * 8) + (lane % 4 * 2) + (i % 2);
}

/// Bit i is set if a thread's i-th value lies left of a column. A row has at most 128 columns.
TW_HOST_DEVICE constexpr std::uint32_t values_left_of(int lane, int column) {
  const int ahead = clamp(column - fragment_column(lane, 0), 0, 128);
  const int count = (ahead / 8 * 2) + min(ahead % 8, 2);
  return static_cast<std::uint32_t>((std::uint64_t{1} << count) - 1);
}

/// fp32 results. Each run of four values is one mma.sync's, over eight columns.
template <int Columns>
struct Accumulator {
  static constexpr int kPerRow = Columns / 4;

  float values[Columns / 2];

  TW_HOST_DEVICE float& at(int half, int i) { return values[(i / 2 * 4) + (2 * half) + (i % 2)]; }
  [[nodiscard]] TW_HOST_DEVICE float at(int half, int i) const {
    return values[(i / 2 * 4) + (2 * half) + (i % 2)];
  }

  /// Calls visit(value, half, i) on each of the thread's values.
  template <class Visit>
  TW_HOST_DEVICE void for_each(Visit visit) {
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      TW_UNROLL for (int i = 0; i < kPerRow; ++i) visit(at(half, i), half, i);
    }
  }
};

/// The A operand of an MMA, as pairs of 16-bit values. Each run of four pairs feeds one
/// instruction, over 16 columns.
template <int Columns>
struct FragmentA {
  std::uint32_t pairs[Columns / 4];

  /// The pair that holds values i and i + 1 of a row.
  TW_HOST_DEVICE std::uint32_t& at(int half, int i) { return pairs[(i / 2 * 2) + half]; }
  TW_HOST_DEVICE std::uint32_t* step(int index) { return pairs + (4 * index); }
};

#ifdef __CUDACC__

TW_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

TW_DEVICE float max_across_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

TW_DEVICE float sum_across_row(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

#endif

}  // namespace tilewright::cuda
