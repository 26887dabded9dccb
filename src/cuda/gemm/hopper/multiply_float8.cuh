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

  struct Operands {
    Descriptor a, b;
  };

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
    Operands operands = operands_of(0);

    // Whatever stands between one product's end and the next one's start idles the tensor cores.
    const auto add_block = [&](auto factors_of) {
      TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
        const auto factors = factors_of(slab);
        // The second wait ends at once. Its branch keeps ptxas from starting one slab's product
        // before it has added up the other's, for which there are no registers.
        stages_.wait_until_full();
        Accumulator<kColumns> product;
        start<AIsE4M3, BIsE4M3>(operands, product);
        const int slot = stages_.slot();
        if (slab == Slabs - 1) stages_.advance();
        operands = operands_of((slab + 1) % Slabs);
        finish<0>(product);
        if (slab == Slabs - 1) stages_.release(slot, seat_.warp);
        product.for_each([&](float value, int half, int i) {
          sums.at(half, (slab * product.kPerRow) + i) += value * factors.at(half, i);
        });
      }
    };
    const auto add_scaled_blocks = [&]<int Runs>() {
      constexpr int kTurns = BlockScales<C>::kBlocks;
      TW_NO_UNROLL for (int first = 0; first < blocks; first += kTurns) {
        const auto products = scales_.template move_to<Runs>(first);
        TW_NO_UNROLL for (int turn = 0; turn < min(blocks - first, kTurns); ++turn) {
          add_block([&](int slab) { return products.of(turn, slab); });
        }
      }
    };

    if (!has_block_scales(params_.problem)) {
      TW_NO_UNROLL for (int block = 0; block < blocks; ++block) {
        add_block([](int) { return Factors<1>{.of = {{1.0F}, {1.0F}}}; });
      }
    } else if (params_.problem.gate.layout == Gate::Layout::kHalves) {
      add_scaled_blocks.template operator()<2>();
    } else {
      add_scaled_blocks.template operator()<1>();
    }
  }

  [[nodiscard]] TW_DEVICE Operands operands_of(int slab) const {
    return {.a = {stages_.a() + (seat_.row(2 * slab) * kPanelRowBytes), kPieceBytes},
            .b = {stages_.b() + (seat_.column(0) * kPanelRowBytes), kPieceBytes}};
  }

  template <bool AIsE4M3, bool BIsE4M3>
  static TW_DEVICE void start(const Operands& of, Accumulator<kColumns>& product) {
    ptx::discard(product.values);
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < 4; ++step) {
      ptx::Wgmma<kColumns>::template issue_float8<AIsE4M3, BIsE4M3>(
          product.values, of.a.at(32 * step), of.b.at(32 * step), step > 0);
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
