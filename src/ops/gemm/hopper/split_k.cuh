// The split-K reduction, in fp32 or int32, and always in the same order. Every split but the last
// stores its partial accumulators in the workspace, and the last adds them to its own. Each warp
// deals only with the same warp of the other splits, so partials need no layout, and the CTA no
// barrier.
#pragma once

#include "cuda/tile/flag.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class SplitKReduction {
 public:
  TW_DEVICE SplitKReduction(const Params& params, const Tile& tile, WarpTile<C> warp_tile)
      : params_(params),
        rows_(uniform(tile.rows)),
        partial_(uniform(tile.partial)),
        warp_tile_(warp_tile) {}

  TW_DEVICE void store_partial(const Accumulators<C>& acc) const {
    float4* to = vectors(partial_);
    TW_UNROLL for (int i = 0; i < kVectors; ++i) {
      const float* values = acc.values + (4 * i);
      if (exists(i))
        __stcg(to + (32 * i), {values[kOdd], values[1 - kOdd], values[2 + kOdd], values[3 - kOdd]});
    }
    // Raising a flag waits for the stores, and no owner looks before a helper's last turn.
    const int helpers = params_.order.helpers;
    if (partial_ + helpers < params_.order.partials()) return;
    __syncwarp();
    const int earlier = partial_ - (lane_index() * helpers);
    if (earlier >= 0) flag(earlier).raise();
  }

  TW_DEVICE void reduce(Accumulators<C>& acc) const {
    const int others = params_.order.splits - 1;
    const Flag stored = flag(partial_of(min(lane_index(), others - 1)));
    stored.wait(/*pause_ns=*/20);
    if (lane_index() < others) stored.lower();
    __syncwarp();
    TW_NO_UNROLL for (int split = 0; split < others; ++split) {
      const float4* from = vectors(partial_of(split));
      TW_UNROLL for (int first = 0; first < kVectors; first += kInFlight) {
        float4 loaded[kInFlight] = {};
        TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
          if (exists(first + i)) loaded[i] = __ldcg(from + (32 * (first + i)));
        }
        TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
          float* values = acc.values + (4 * (first + i));
          add(values[kOdd], loaded[i].x);
          add(values[1 - kOdd], loaded[i].y);
          add(values[2 + kOdd], loaded[i].z);
          add(values[3 - kOdd], loaded[i].w);
        }
      }
    }
  }

 private:
  static constexpr int kVectors = C.subtiles * kSubtileValues / 4;
  static constexpr int kInFlight = min(kVectors, 16);
  /// A vector access decides which registers its values get. With pairs swapped, each fp8
  /// accumulator lies in the other register bank than the partial that is promoted into it.
  static constexpr int kOdd = C.float8() ? 1 : 0;

  static TW_DEVICE void add(float& sum, float term) {
    sum = C.integer() ? __uint_as_float(__float_as_uint(sum) + __float_as_uint(term)) : sum + term;
  }

  [[nodiscard]] TW_DEVICE bool exists(int vector) const {
    return warp_tile_.warp_row(vector / 8, vector % 8 / 2) < rows_;
  }

  [[nodiscard]] TW_DEVICE int partial_of(int split) const {
    return partial_ + (split * params_.order.split_tiles);
  }

  /// Of the warp's flag and vectors.
  [[nodiscard]] TW_DEVICE int index(int partial) const {
    const int cta = (partial * params_.shape.cluster) + cta_rank(params_);
    return (((cta * params_.shape.consumers()) + warp_tile_.consumer) * 4) + warp_tile_.warp;
  }
  [[nodiscard]] TW_DEVICE Flag flag(int partial) const {
    return {params_.flags[index(partial)], params_.token};
  }
  [[nodiscard]] TW_DEVICE float4* vectors(int partial) const {
    return reinterpret_cast<float4*>(params_.partials) +
           (index(partial) * params_.partial_vectors * 32) + ptx::fresh_lane_index();
  }

  const Params& params_;
  int rows_, partial_;
  WarpTile<C> warp_tile_;
};

}  // namespace tilewright::cuda::hopper_gemm
