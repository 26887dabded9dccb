// Moves a warp's fragments to and from row-major global memory, in the plainest way: what surrounds
// a stage under test should have no room for a fault. `corner` is the first of the warp's 16 rows.
#pragma once

#include <cstdint>

#include "cuda/tile/fragment.cuh"

namespace tilewright::cuda::selftest {

TW_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }

TW_DEVICE int fragment_offset(int half, int i, int stride) {
  return (fragment_row(lane_index(), half) * stride) + fragment_column(lane_index(), i);
}

template <int Columns>
TW_DEVICE void load(Accumulator<Columns>& to, const float* corner, int stride) {
  to.for_each(
      [&](float& value, int half, int i) { value = corner[fragment_offset(half, i, stride)]; });
}

template <int Columns, class Element>
TW_DEVICE void load(Operand<Columns>& to, const Element* corner, int stride) {
  TW_UNROLL for (int half = 0; half < 2; ++half) {
    TW_UNROLL for (int i = 0; i < Columns / 4; i += 2) {
      to.at(half, i) =
          *reinterpret_cast<const std::uint32_t*>(corner + fragment_offset(half, i, stride));
    }
  }
}

template <int Columns>
TW_DEVICE void store(Accumulator<Columns>& from, float* corner, int stride) {
  from.for_each(
      [&](float value, int half, int i) { corner[fragment_offset(half, i, stride)] = value; });
}

}  // namespace tilewright::cuda::selftest
