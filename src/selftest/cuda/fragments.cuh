// Moves a warp's fragments to and from row-major global memory, in the plainest way: what surrounds
// a stage under test should have no room for a fault. `corner` is the first of the warp's 16 rows.
#pragma once

#include <cstdint>

#include "cuda/tile/fragment.cuh"

namespace tilewright::cuda::selftest {

TW_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }

/// Calls visit(half, i, pointer) for each of a thread's pairs of neighbouring values.
template <int Columns, class Value, class Visit>
TW_DEVICE void for_each_pair(Value* corner, int stride, Visit visit) {
  TW_UNROLL for (int half = 0; half < 2; ++half) {
    Value* row =
        corner + (fragment_row(lane_index(), half) * stride) + fragment_column(lane_index(), 0);
    TW_UNROLL for (int i = 0; i < Columns / 4; i += 2) visit(half, i, row + fragment_column(0, i));
  }
}

template <int Columns>
TW_DEVICE void load(Accumulator<Columns>& to, const float* corner, int stride) {
  for_each_pair<Columns>(corner, stride, [&](int half, int i, const float* pair) {
    to.at(half, i) = pair[0];
    to.at(half, i + 1) = pair[1];
  });
}

template <int Columns, class Element>
TW_DEVICE void load(FragmentA<Columns>& to, const Element* corner, int stride) {
  for_each_pair<Columns>(corner, stride, [&](int half, int i, const Element* pair) {
    to.at(half, i) = *reinterpret_cast<const std::uint32_t*>(pair);
  });
}

template <int Columns>
TW_DEVICE void store(const Accumulator<Columns>& from, float* corner, int stride) {
  for_each_pair<Columns>(corner, stride, [&](int half, int i, float* pair) {
    *reinterpret_cast<float2*>(pair) = {from.at(half, i), from.at(half, i + 1)};
  });
}

}  // namespace tilewright::cuda::selftest
