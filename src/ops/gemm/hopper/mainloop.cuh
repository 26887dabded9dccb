// The main loop for fp16 and bf16. A consumer computes 64 columns of b, transposed, times the
// transpose of all the tile's rows of a.
#pragma once

#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Multiplier {
 public:
  TW_DEVICE Multiplier(const Params& params, Seat<C> seat)
      : params_(params), stages_(params, seat) {}

  /// Height and layout are part of wgmma's opcode, so each has a loop of its own.
  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) {
    const int rows = uniform(tile.rows);
    const int blocks = uniform(tile.blocks);
    ptx::discard(sums.values);
    const bool b_is_transposed = params_.sources[kB].transposed;
    if (params_.sources[kA].transposed) {
      b_is_transposed ? fit<true, true>(rows, blocks, sums) : fit<true, false>(rows, blocks, sums);
    } else {
      b_is_transposed ? fit<false, true>(rows, blocks, sums)
                      : fit<false, false>(rows, blocks, sums);
    }
  }

 private:
  /// Bisects for the least height that holds the rows.
  template <bool TransposedA, bool TransposedB, int Above = 0, int UpTo = C.pieces * kPiece>
  TW_DEVICE void fit(int rows, int blocks, Sums<C>& sums) {
    constexpr int kStep = TransposedA ? kPiece : kStripRows;
    constexpr int kMiddle = (Above + UpTo) / 2 / kStep * kStep;
    if constexpr (UpTo - Above == kStep) {
      loop<UpTo, TransposedA, TransposedB>(blocks, sums);
    } else if (rows > kMiddle) {
      fit<TransposedA, TransposedB, kMiddle, UpTo>(rows, blocks, sums);
    } else {
      fit<TransposedA, TransposedB, Above, kMiddle>(rows, blocks, sums);
    }
  }

  template <int Rows, bool TransposedA, bool TransposedB>
  TW_DEVICE void loop(int blocks, Sums<C>& sums) {
    // 16 values of K: along a row of the stage, or down 16 of its rows.
    constexpr int kStepOfA = TransposedA ? 16 * kPanelRowBytes : 32;
    constexpr int kStepOfB = TransposedB ? 16 * kPanelRowBytes : 32;
    // One wgmma covers at most 256 rows. All of a kernel's loops must divide the sums alike.
    constexpr int kSeam = C.tall() && Rows > 128 ? 128 : 0;
    int previous = 0;
    int block = 0;
    TW_NO_UNROLL do {
      const Descriptor a = stages_.a();
      const Descriptor b = stages_.b();
      stages_.wait_until_full();
      ptx::wgmma_fence();
      TW_UNROLL for (int step = 0; step < 4; ++step) {
        const auto issue = [&]<int From, int To>() {
          ptx::Wgmma<To - From>::template issue<C.input == Input::kFloat16, TransposedA,
                                                TransposedB>(
              sums.values + (From / 2), b.at(step * kStepOfB),
              a.at((From * kPanelRowBytes) + (step * kStepOfA)), step > 0 || block > 0);
        };
        if constexpr (kSeam > 0) issue.template operator()<0, kSeam>();
        issue.template operator()<kSeam, Rows>();
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      stages_.release(previous, block > 0);
      previous = stages_.slot();
      stages_.advance();
    }
    while (++block < blocks);
    ptx::wgmma_wait<0>();
    ptx::pin(reinterpret_cast<float (&)[Rows / 2]>(sums.values));
    stages_.release(previous);
  }

  const Params& params_;
  ConsumedStages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
