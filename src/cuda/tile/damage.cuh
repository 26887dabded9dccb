// Finds the wrong values among a problem's boundaries (core/boundaries.h), with many threads.
#pragma once

#include "core/boundaries.h"
#include "cuda/tile/fragment.cuh"

namespace tilewright::cuda {

/// For a whole warp. `boundaries` has inspect() and spread().
template <class Boundaries>
TW_DEVICE Damage warp_find_damage(const Boundaries& boundaries) {
  const Damage own = boundaries.inspect(lane_index(), 32);
  if (!__any_sync(kAllLanes, own.exists())) [[likely]] {
    return {};
  }
  return boundaries.spread({.first = __reduce_min_sync(kAllLanes, own.first),
                            .last = __reduce_max_sync(kAllLanes, own.last)});
}

/// For a whole CTA, whose threads share the search until they find something.
template <class Boundaries>
TW_DEVICE Damage cta_find_damage(const Boundaries& boundaries) {
  const Damage own =
      boundaries.inspect(static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x));
  return __syncthreads_or(own.exists()) != 0 ? warp_find_damage(boundaries) : Damage{};
}

}  // namespace tilewright::cuda
