// The main loop for fp8. Tensor cores keep only about 14 bits of an fp8 sum, so each block of 128
// is summed from zero and then added to the total in fp32, which is also where its scales apply.
// One consumer adds while the other multiplies.
#pragma once

#include "cuda/gemm/hopper/block_scales.cuh"
#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Float8Multiplier {
 public:
  TW_DEVICE Float8Multiplier(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), stages_(params), scales_(params, seat) {}

  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) {
    const bool a_is_e4m3 = params_.problem.a.dtype == DType::kFloat8E4M3;
    const bool b_is_e4m3 = params_.problem.b.dtype == DType::kFloat8E4M3;
    sums = {};
    if (seat_.row(0) >= uniform(tile.rows)) {
      stand_by(uniform(tile.blocks));
      scales_.open_next_tile();
    } else if (a_is_e4m3) {
      b_is_e4m3 ? fit<true, true>(tile, sums) : fit<true, false>(tile, sums);
    } else {
      b_is_e4m3 ? fit<false, true>(tile, sums) : fit<false, false>(tile, sums);
    }
  }

 private:
  /// Of a slab: the 64 rows that one wgmma covers.
  static constexpr int kColumns = C.small ? kPiece : 2 * kPiece;

  template <bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void fit(const Tile& tile, Sums<C>& sums) {
    if constexpr (!C.small) {
      if (seat_.row(2) < uniform(tile.rows)) return loop<2, AIsE4M3, BIsE4M3>(tile, sums);
    }
    loop<1, AIsE4M3, BIsE4M3>(tile, sums);
  }

  template <int Slabs, bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void loop(const Tile& tile, Sums<C>& sums) {
    const int blocks = uniform(tile.blocks);
    TW_NO_UNROLL for (int first = 0; first < blocks; first += BlockScales<C>::kBlocks) {
      scales_.move_to(first);
      TW_NO_UNROLL for (int turn = 0; turn < min(blocks - first, BlockScales<C>::kBlocks); ++turn) {
        TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
          // The second wait ends at once. Its branch keeps ptxas from starting one slab's product
          // before it has added up the other's, for which there are no registers.
          stages_.wait_until_full();
          Accumulator<kColumns> product;
          start<AIsE4M3, BIsE4M3>(slab, product);
          float factors[2][2];
          scales_.get(turn, slab, factors);
          finish<0>(product);
          if (slab == Slabs - 1) stages_.release(stages_.slot(), seat_.warp);
          product.for_each([&](float value, int half, int i) {
            sums.at(half, (slab * product.kPerRow) + i) += value * factors[half][i / 8 % 2];
          });
        }
        stages_.advance();
      }
    }
  }

  template <bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void start(int slab, Accumulator<kColumns>& product) const {
    const Descriptor a(stages_.a() + (seat_.row(2 * slab) * kPanelRowBytes), kPieceBytes);
    const Descriptor b(stages_.b() + (seat_.column(0) * kPanelRowBytes), kPieceBytes);
    ptx::discard(product.values);
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < 4; ++step) {
      ptx::Wgmma<kColumns>::template issue_float8<AIsE4M3, BIsE4M3>(product.values, a.at(32 * step),
                                                                    b.at(32 * step), step > 0);
    }
    ptx::wgmma_commit();
  }

  /// The tile has too few rows for this consumer.
  TW_DEVICE void stand_by(int blocks) {
    TW_NO_UNROLL for (int block = 0; block < blocks; ++block) {
      stages_.wait_until_full();
      // With no wgmma to hold them together, a slow warp could miss a whole lap of the ring.
      ptx::named_sync(1 + seat_.consumer, kWarpgroupThreads);
      stages_.release(stages_.slot(), seat_.warp);
      stages_.advance();
    }
  }

  const Params& params_;
  Seat<C> seat_;
  Stages stages_;
  BlockScales<C> scales_;
};

}  // namespace tilewright::cuda::hopper_gemm
