// An entry of a list, as every GPU kernel sees it.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/tile/fragment.cuh"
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

/// Where a key's parts lie. That takes a long chain of instructions, so each lane finds a key of
/// its own, and the lanes that load one get it by shuffles.
template <CacheLayout Layout>
class KeyAddress {
 public:
  KeyAddress() = default;
  explicit TW_DEVICE KeyAddress(const ListedKey& key) {
    const KeyCache& cache = key.cache;
    const std::byte* page = cache.page_start(key.place.page);
    if constexpr (Layout == CacheLayout::kPlain) {
      start_ = static_cast<const std::byte*>(cache.tensor.data) + (2 * cache.offset(key.place));
    } else {
      start_ = page + format_of(Layout).codes_at(key.place.row);
      if constexpr (kScalesLieApart)
        scales_ = page + format_of(Layout).scales_at(key.place.row, cache.page_size.value());
    }
    if (!key.exists()) start_ = nullptr;
  }

  [[nodiscard]] TW_DEVICE KeyAddress of_lane(int lane) const {
    const auto shuffled = [lane](const std::byte* own) {
      return reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane));
    };
    KeyAddress other;
    other.start_ = shuffled(start_);
    if constexpr (kScalesLieApart) other.scales_ = shuffled(scales_);
    return other;
  }

  [[nodiscard]] TW_DEVICE bool exists() const { return start_ != nullptr; }
  [[nodiscard]] TW_DEVICE const std::byte* start() const { return start_; }
  [[nodiscard]] TW_DEVICE const std::byte* tail() const {
    return start_ + format_of(Layout).tail_at(0);
  }
  [[nodiscard]] TW_DEVICE const std::byte* scales() const {
    return kScalesLieApart ? scales_ : start_ + format_of(Layout).coded;
  }

  static constexpr bool kScalesLieApart =
      Layout != CacheLayout::kPlain && !format_of(Layout).has_inline_scales;

 private:
  const std::byte* start_ = nullptr;
  const std::byte* scales_ = nullptr;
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
