// The main loop for fp16 and bf16. A consumer computes 64 columns of b, transposed, times the
// transpose of all the tile's rows of a.
#pragma once

#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Multiplier {
 public:
  TW_DEVICE Multiplier(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), stages_(params) {}

  /// Height and layout are part of wgmma's opcode, so each has a loop of its own.
  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) {
    const int rows = uniform(tile.rows);
    const int blocks = uniform(tile.blocks);
    ptx::discard(sums.values);
    if (params_.a.transposed) {
      params_.b.transposed ? fit<true, true>(rows, blocks, sums)
                           : fit<true, false>(rows, blocks, sums);
    } else {
      params_.b.transposed ? fit<false, true>(rows, blocks, sums)
                           : fit<false, false>(rows, blocks, sums);
    }
  }

 private:
  /// Bisects for the least height that holds the rows.
  template <bool TransposedA, bool TransposedB, int Above = 0, int UpTo = C.pieces() * kPiece>
  TW_DEVICE void fit(int rows, int blocks, Sums<C>& sums) {
    constexpr int kMiddle = (Above + UpTo) / 2;
    if constexpr (UpTo - Above == (TransposedA ? kPiece : kStripRows)) {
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
    int previous = 0;
    int block = 0;
    TW_NO_UNROLL do {
      const Descriptor a(stages_.a(), kPieceBytes);
      const Descriptor b(stages_.b() + (seat_.consumer * kPieceBytes), kPieceBytes);
      stages_.wait_until_full();
      ptx::wgmma_fence();
      TW_UNROLL for (int step = 0; step < 4; ++step) {
        ptx::Wgmma<Rows>::template issue<C.input == Input::kFloat16, TransposedA, TransposedB>(
            sums.values, b.at(step * kStepOfB), a.at(step * kStepOfA), step > 0 || block > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      stages_.release(previous, seat_.warp, block > 0);
      previous = stages_.slot();
      stages_.advance();
    }
    while (++block < blocks);
    ptx::wgmma_wait<0>();
    ptx::pin(reinterpret_cast<float (&)[Rows / 2]>(sums.values));
    stages_.release(previous, seat_.warp);
  }

  const Params& params_;
  Seat<C> seat_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
