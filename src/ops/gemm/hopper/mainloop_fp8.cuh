// The main loop for fp8. Tensor cores keep only about 14 bits of an fp8 sum, so each block of 128
// is summed from zero and then added to the total in fp32, which is also where its scales apply.
// One consumer adds while the other multiplies.
#pragma once

#include <type_traits>

#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/block_scales.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Float8Multiplier {
 public:
  TW_DEVICE Float8Multiplier(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), stages_(params, seat), scales_(params, seat) {}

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
  static constexpr int kColumns = C.small() ? kPiece : 2 * kPiece;

  struct Operands {
    Descriptor a, b;
  };

  template <bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void fit(const Tile& tile, Sums<C>& sums) {
    if constexpr (!C.small()) {
      if (seat_.row(2) < uniform(tile.rows)) return loop<2, AIsE4M3, BIsE4M3>(tile, sums);
    }
    loop<1, AIsE4M3, BIsE4M3>(tile, sums);
  }

  template <int Slabs, bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void loop(const Tile& tile, Sums<C>& sums) {
    const int blocks = uniform(tile.blocks);
    Operands operands = operands_of(0);

    // Whatever stands between one product's end and the next one's start idles the tensor cores.
    const auto add_block = [&](auto factors_of, int turn) {
      TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
        const auto factors = factors_of(turn, slab);
        // The second wait ends at once. Its branch keeps ptxas from starting one slab's product
        // before it has added up the other's, for which there are no registers.
        stages_.wait_until_full();
        Accumulator<kColumns> product;
        start<AIsE4M3, BIsE4M3>(operands, product);
        const int slot = stages_.slot();
        if (slab == Slabs - 1) stages_.advance();
        operands = operands_of((slab + 1) % Slabs);
        finish<0>(product);
        if (slab == Slabs - 1) stages_.release(slot);
        add(product, factors, slab, sums);
      }
    };
    const auto add_blocks = [&](auto factors_of, int count) {
      int turn = 0;
      // With the factors of a gate in halves, there are too few registers for two.
      if constexpr (C.small() && std::is_same_v<decltype(factors_of(0, 0)), Factors<1>>) {
        TW_NO_UNROLL for (; turn + 1 < count; turn += 2) {
          add_two_blocks<AIsE4M3, BIsE4M3>(factors_of, turn, sums);
        }
        operands = operands_of(0);
      }
      TW_NO_UNROLL for (; turn < count; ++turn) add_block(factors_of, turn);
    };
    const auto add_scaled_blocks = [&]<int Runs>() {
      constexpr int kTurns = BlockScales<C>::kBlocks;
      TW_NO_UNROLL for (int first = 0; first < blocks; first += kTurns) {
        const auto products = scales_.template move_to<Runs>(first);
        add_blocks([&](int turn, int slab) { return products.of(turn, slab); },
                   min(blocks - first, kTurns));
      }
    };

    if (!has_block_scales(params_.problem)) {
      add_blocks([](int, int) { return Factors<1>{.of = {{1.0F}, {1.0F}}}; }, blocks);
    } else if (params_.problem.gate.layout == Gate::Layout::kHalves) {
      add_scaled_blocks.template operator()<2>();
    } else {
      add_scaled_blocks.template operator()<1>();
    }
  }

  /// A small tile may have no other consumer to fill the gaps, so it keeps two products in flight.
  template <bool AIsE4M3, bool BIsE4M3, class FactorsOf>
  TW_DEVICE void add_two_blocks(FactorsOf factors_of, int turn, Sums<C>& sums) {
    Accumulator<kColumns> products[2];
    int slots[2];
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      const Operands operands = operands_of(0);
      stages_.wait_until_full();
      start<AIsE4M3, BIsE4M3>(operands, products[i]);
      slots[i] = stages_.slot();
      stages_.advance();
    }
    const auto first = factors_of(turn, 0);
    finish<1>(products[0]);
    stages_.release(slots[0]);
    add(products[0], first, 0, sums);
    ptx::pin(sums.values);
    const auto second = factors_of(turn + 1, 0);
    finish<0>(products[1]);
    stages_.release(slots[1]);
    add(products[1], second, 0, sums);
  }

  template <int Runs>
  static TW_DEVICE void add(Accumulator<kColumns>& product, Factors<Runs> factors, int slab,
                            Sums<C>& sums) {
    product.for_each([&](float value, int half, int i) {
      sums.at(half, (slab * product.kPerRow) + i) += value * factors.at(half, i);
    });
  }

  [[nodiscard]] TW_DEVICE Operands operands_of(int slab) const {
    return {.a = stages_.a().nth(slab, 2 * kPieceBytes), .b = stages_.b()};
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
      stages_.release(stages_.slot());
      stages_.advance();
    }
  }

  const Params& params_;
  Seat<C> seat_;
  ConsumedStages stages_;
  BlockScales<C> scales_;
};

}  // namespace tilewright::cuda::hopper_gemm
