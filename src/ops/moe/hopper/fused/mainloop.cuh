// Computes a tile's transpose: wgmma's A is the consumer's 64 columns of a slab, and its B is all
// the tile's rows. An expert's few rows then cost no more than 16, and a gate meets its up in
// registers. fp8 is promoted every 128 of K, as in the GEMM kernel.
#pragma once

#include "cuda/tile/warpgroup.cuh"
#include "ops/moe/hopper/fused/storage.cuh"

namespace tilewright::cuda::fused_moe {

template <class C>
using Sums = Accumulator<C::kMostRows>[kSlabs];

template <class C>
class Mainloop {
 public:
  TW_DEVICE Mainloop(Stages& stages, int consumer) : stages_(stages), consumer_(consumer) {}

  /// Bisects for the least height that holds the rows. The last stage is not released.
  template <int Above = 0, int UpTo = C::kMostRows>
  TW_DEVICE void run(int rows, int k_blocks, Sums<C>& sums) {
    constexpr int kMiddle = (Above + UpTo) / 2 / kRowStep * kRowStep;
    if constexpr (UpTo - Above == kRowStep) {
      loop<UpTo>(k_blocks, sums);
    } else if (rows > kMiddle) {
      run<kMiddle, UpTo>(rows, k_blocks, sums);
    } else {
      run<Above, kMiddle>(rows, k_blocks, sums);
    }
  }

 private:
  static constexpr int kSteps = kStageRowBytes / 32;

  [[nodiscard]] TW_DEVICE Descriptor weights(int slab) const {
    return {stages_.slab(slab) + (consumer_ * kSlabBytes / 2), 0};
  }

  template <int Rows>
  TW_DEVICE void loop(int k_blocks, Sums<C>& sums) {
    TW_UNROLL for (auto& slab : sums) {
      TW_UNROLL for (int i = 0; i < Rows / 2 && C::kFloat8; ++i) slab.values[i] = 0;
    }
    TW_NO_UNROLL for (int k_block = 0;; stages_.release()) {
      if constexpr (C::kFloat8) {
        promote<Rows>(sums);
      } else {
        multiply<Rows>(sums, k_block > 0);
      }
      if (++k_block == k_blocks) break;
    }
  }

  template <int Rows>
  TW_DEVICE void multiply(Sums<C>& sums, bool add) const {
    const Descriptor rows(stages_.rows(), 0);
    stages_.wait_for_weights();
    stages_.wait_for_rows();
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < kSteps; ++step) {
      TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::Wgmma<Rows>::template issue<kIsHalf<typename C::Value>, false>(
            sums[slab].values, weights(slab).at(32 * step), rows.at(32 * step), add || step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    TW_UNROLL for (auto& slab : sums) ptx::pin(reinterpret_cast<float (&)[Rows / 2]>(slab.values));
  }

  template <int Rows>
  TW_DEVICE void promote(Sums<C>& sums) const {
    const Descriptor rows(stages_.rows(), 0);
    stages_.wait_for_rows();
    TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      // The second wait ends at once. Its branch keeps ptxas from holding two partials.
      stages_.wait_for_weights();
      Accumulator<Rows> partial;
      ptx::discard(partial.values);
      ptx::wgmma_fence();
      TW_UNROLL for (int step = 0; step < kSteps; ++step) {
        ptx::Wgmma<Rows>::template issue_float8<true, true>(
            partial.values, weights(slab).at(32 * step), rows.at(32 * step), step > 0);
      }
      ptx::wgmma_commit();
      const auto* factors =
          reinterpret_cast<const float4*>(stages_.factors(slab)) + (lane_index() % 4);
      finish<0>(partial);
      TW_UNROLL for (int first = 0; first < partial.kPerRow; first += 4) {
        const float4 four = factors[first];
        const float own[] = {four.x, four.y, four.z, four.w};
        TW_UNROLL for (int i = 0; i < 8; ++i) {
          sums[slab].at(i / 4, first + (i % 4)) += partial.at(i / 4, first + (i % 4)) * own[i % 4];
        }
      }
    }
  }

  Stages& stages_;
  int consumer_;
};

}  // namespace tilewright::cuda::fused_moe
