// A histogram of a query's scores, which all its CTAs share while they score. If top_k scores are
// known to lie in some bin or above it, none below that bin can be chosen.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace tilewright::cuda::indexer {

/// Little is known of the scores beforehand, so bins widen with their distance from a pivot: there
/// are eight to an octave, on either side. They decide how much is dropped early, but never what is
/// chosen.
struct Bins {
  static constexpr int kCount = 128;

  /// A pivot, whose low bits hold the size of the nearest bins: CTAs agree on both by one atomic.
  /// It is 0 until they have.
  std::uint32_t word;

  static TW_HOST_DEVICE Bins around(float pivot, float spread) {
    constexpr int kNearest = 5 * 8;  // They are a 32nd of the spread.
    const int nearest = clamp(size_of(spread) - kNearest, 1, kSizes - 1 - kCount);
    const float finite = size_of(pivot) < kSizes - 8 ? pivot : 0.0F;
    return {(std::bit_cast<std::uint32_t>(finite) / kSizes * kSizes) + nearest};
  }

  /// A better score never has a lower bin, and NaN is the best.
  [[nodiscard]] TW_HOST_DEVICE int of(float score) const {
    constexpr int kSide = kCount / 2;
    const float distance = score - std::bit_cast<float>(word);
    const int steps = clamp(size_of(distance) - static_cast<int>(word % kSizes), 0, kSide - 1);
    return distance < 0 ? kSide - 1 - steps : kSide + steps;
  }

 private:
  static constexpr int kSizes = 1 << 11;

  /// The exponent, and three bits more.
  static TW_HOST_DEVICE int size_of(float value) {
    return (std::bit_cast<int>(value) >> 20) & (kSizes - 1);
  }
};

struct alignas(16) Tally {
  unsigned counts[Bins::kCount];
  Bins bins;  ///< The first warp to score sets them, from a sample.
};

}  // namespace tilewright::cuda::indexer
