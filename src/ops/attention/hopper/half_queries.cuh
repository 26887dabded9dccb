// Over an fp8 cache both GEMMs run in fp16, as fp8 widens to it in a quarter of the instructions
// that bf16 takes. So other queries are converted, once for a tile. A row of bf16 that does not
// suit fp16's range is first scaled by a power of two, which is taken out of its scores again.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/float8_tiles.cuh"

namespace tilewright::cuda::hopper {

/// The type of both GEMMs' operands, where `Element` is that of a 16-bit Q or output.
template <Config C, class Element>
using OperandOf = std::conditional_t<C.multiplies_float8(), E4M3Pair,
                                     std::conditional_t<C.widens(), Half, Element>>;

template <Config C, class Element>
inline constexpr bool kConvertsQueries = C.widens() && !kIsHalf<Element>;

class HalfQueries {
 public:
  /// Converts a warp's 16 rows where they lie. A barrier of the warpgroup must follow.
  template <int Columns>
  TW_DEVICE void convert(SharedTile<kWarpgroupRows, Columns>& tile, DType dtype, int warp) {
    if (dtype == DType::kFloat8E4M3) {
      widen_own_rows<true>(reinterpret_cast<Float8Tail<kWarpgroupRows, Columns>&>(tile));
      return ptx::fence_async_proxy();
    }
    const std::uint32_t first = tile.fragment_address(16 * warp);
    std::uint32_t largest[2] = {};
    for_each_fragment(tile, first, [&](const std::uint32_t (&pairs)[4], std::uint32_t) {
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        largest[i % 2] = __vmaxu2(largest[i % 2], pairs[i] & 0x7FFF7FFFU);
      }
    });
    const int shifts[2] = {shift_for(largest[0]), shift_for(largest[1])};
    for_each_fragment(tile, first, [&](std::uint32_t (&pairs)[4], std::uint32_t address) {
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        const float factor = __int_as_float((kBias + shifts[i % 2]) << 23);
        pairs[i] = pack<Half>(low_of(pairs[i]) * factor, high_of(pairs[i]) * factor);
      }
      ptx::store_matrices(address, pairs);
    });
    ptx::fence_async_proxy();
    factors_ = ((kBias - shifts[0]) << 7) | ((kBias - shifts[1]) << 23);
    any_scaled_ = __any_sync(kAllLanes, factors_ != kOnes);
  }

  template <int Keys>
  TW_DEVICE void restore(Accumulator<Keys>& scores) const {
    if (any_scaled_) [[unlikely]] {
      scores.for_each([&](float& score, int half, int) {
        score *= half == 0 ? low_of(factors_) : high_of(factors_);
      });
    }
  }

 private:
  static constexpr int kBias = 127;  ///< Of the exponents of bf16 and fp32.
  static constexpr std::uint32_t kOnes = (kBias << 7) | (kBias << 23);

  static TW_DEVICE float low_of(std::uint32_t pair) { return __uint_as_float(pair << 16); }
  static TW_DEVICE float high_of(std::uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

  /// A row whose largest value lies between 2^-4 and 2^15 stays as it is, and is then exact to
  /// 2^-21 of that value. Any other goes to the top of this range.
  static TW_DEVICE int shift_for(std::uint32_t magnitudes) {
    const float largest =
        max_across_row(static_cast<float>(max(magnitudes >> 16, magnitudes & 0xFFFF)));
    const int exponent = (static_cast<int>(largest) >> 7) - kBias;
    const bool suits = largest == 0.0F || (exponent >= -4 && exponent <= 14);
    return suits ? 0 : min(14 - exponent, kBias - 1);
  }

  template <class Tile, class Visit>
  static TW_DEVICE void for_each_fragment(Tile& tile, std::uint32_t first, Visit visit) {
    TW_NO_UNROLL for (int panel = 0; panel < tile.kPanels; ++panel) {
      std::uint32_t pairs[4][4];
      const auto address = [&](int i) {
        return tile.shifted(first, 16 * i) + (panel * tile.kPanelBytes);
      };
      TW_UNROLL for (int i = 0; i < 4; ++i) ptx::load_matrices(pairs[i], address(i));
      TW_UNROLL for (int i = 0; i < 4; ++i) visit(pairs[i], address(i));
    }
  }

  std::uint32_t factors_ = kOnes;  ///< For the scores of the thread's two rows, as bf16.
  bool any_scaled_ = false;
};

}  // namespace tilewright::cuda::hopper
