// An entry of a list, as every GPU kernel sees it.
#pragma once

#include <cmath>

#include "ops/sparse_cache/device_key.cuh"

namespace tilewright::cuda::sparse {

/// Once its slot has arrived. A key that does not exist becomes zeros, and its slot is never read.
struct ListedKey {
  const KeyCache& cache;
  Place place;
  /// 0 for a key. Otherwise it stands in for the logit: -inf for no key, and NaN for a slot past
  /// the pool.
  float mark;

  static TW_DEVICE ListedKey in(const KeyCache& cache, int slot) {
    const float mark = slot < 0 ? -INFINITY : slot < cache.slots() ? 0.0F : NAN;
    return {cache, cache.place_of(mark == 0.0F ? slot : 0), mark};
  }

  [[nodiscard]] TW_DEVICE bool exists() const { return mark == 0.0F; }
};

constexpr int columns_of(CacheLayout layout) {
  return layout == CacheLayout::kPlain ? kMaxKeyDim : format_of(layout).dim;
}

/// Two values of a coded key's tail.
template <class Element>
TW_DEVICE std::uint32_t from_bf16(std::uint32_t pair) {
  if constexpr (!kIsHalf<Element>) return pair;
  return pack<Half>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U));
}

}  // namespace tilewright::cuda::sparse
