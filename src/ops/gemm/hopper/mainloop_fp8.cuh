// The mainloop for fp8. Tensor cores keep only about 14 bits of an fp8 sum, so each k-block of 128
// is summed from zero, and this partial is then promoted: added to the fp32 accumulators, times its
// block scales. One consumer promotes while the other multiplies.
#pragma once

#include <type_traits>

#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/block_scales.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Float8Mainloop {
 public:
  TW_DEVICE Float8Mainloop(const Params& params, WarpTile<C> warp_tile)
      : params_(params),
        warp_tile_(warp_tile),
        stages_(params, warp_tile),
        scales_(params, warp_tile) {}

  TW_DEVICE void run(const Tile& tile, Accumulators<C>& acc) {
    const bool a_is_e4m3 = params_.problem.a.dtype == DType::kFloat8E4M3;
    const bool b_is_e4m3 = params_.problem.b.dtype == DType::kFloat8E4M3;
    acc = {};
    if (warp_tile_.row(0) >= uniform(tile.rows)) {
      stand_by(uniform(tile.k_blocks));
      scales_.open_next_tile();
    } else if constexpr (C.wide) {
      loop<2, true, true>(tile, acc);
    } else if (a_is_e4m3) {
      b_is_e4m3 ? fit<true, true>(tile, acc) : fit<true, false>(tile, acc);
    } else {
      b_is_e4m3 ? fit<false, true>(tile, acc) : fit<false, false>(tile, acc);
    }
  }

 private:
  /// Of a slab: the 64 rows that one wgmma covers. A wide tile's two lie side by side.
  static constexpr int kColumns = C.small() ? kSubtile : 2 * kSubtile;

  struct Operands {
    Descriptor a, b;
  };

  /// Runs the loop for as many slabs as hold rows of the tile.
  template <bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void fit(const Tile& tile, Accumulators<C>& acc) {
    if constexpr (!C.small()) {
      if (warp_tile_.row(2) < uniform(tile.rows)) return loop<2, AIsE4M3, BIsE4M3>(tile, acc);
    }
    loop<1, AIsE4M3, BIsE4M3>(tile, acc);
  }

  template <int Slabs, bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void loop(const Tile& tile, Accumulators<C>& acc) {
    constexpr int kFetched = BlockScales<C>::kFetched;
    const int k_blocks = uniform(tile.k_blocks);
    Operands operands = operands_of(0);
    bool is_full = false;
    Accumulator<kColumns> partial;
    ptx::discard(partial.values);

    // Whatever stands between one MMA's end and the next one's start idles the tensor cores. So
    // scales are traded and fetched, and the next stage is tested, while an MMA runs.
    const auto run_k_block = [&](auto scales_of, int nth, auto meanwhile) {
      decltype(scales_of(0)) scales;
      TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
        if (slab == 0 && !is_full) [[unlikely]]
          stages_.wait_until_full();
        // There are no registers for two partials, so the MMA must seem to need the last one.
        C.small() ? ptx::discard(partial.values) : ptx::pin(partial.values);
        start<AIsE4M3, BIsE4M3>(operands, partial);
        const int slot = stages_.slot();
        if (slab == Slabs - 1) stages_.advance();
        operands = operands_of((slab + 1) % Slabs);
        if (slab == 0) scales = scales_of(nth);
        meanwhile(slab);
        if (slab == 1) is_full = stages_.is_full();
        finish<0>(partial);
        if (slab == Slabs - 1) stages_.release(slot);
        promote(partial, scales, slab, acc);
      }
    };
    const auto run_k_blocks = [&](auto scales_of, int count) {
      int nth = 0;
      // With the scales of a gate in halves, there are too few registers for two partials.
      if constexpr (C.small() && std::is_same_v<decltype(scales_of(0)), Scales<1>>) {
        TW_NO_UNROLL for (; nth + 1 < count; nth += 2) {
          run_two_k_blocks<AIsE4M3, BIsE4M3>(scales_of, nth, acc);
        }
        operands = operands_of(0);
      }
      TW_NO_UNROLL for (; nth < count; ++nth) run_k_block(scales_of, nth, [](int) {});
    };
    const auto run_scaled_k_blocks = [&]<int Runs>() {
      auto fetched = scales_.template take<Runs>();
      const auto scales_of = [&](int nth) { return fetched.template of<Slabs>(nth); };
      int k_block = 0;
      // Scales that must be decoded leave too few registers to do that beside an MMA.
      if constexpr (C.small() || C.narrow_scales()) {
        TW_NO_UNROLL while (true) {
          const int count = min(k_blocks - k_block, kFetched);
          k_block += kFetched;
          k_block < k_blocks ? scales_.fetch() : scales_.open_next_tile();
          run_k_blocks(scales_of, count);
          if (k_block >= k_blocks) break;
          fetched = scales_.template take<Runs>();
        }
      } else {
        // Unrolled, so that no k-block has to ask which of the four it is.
        TW_NO_UNROLL for (; k_block < k_blocks; k_block += kFetched) {
          TW_UNROLL for (int nth = 0; nth < kFetched; ++nth) {
            run_k_block(scales_of, nth, [&](int slab) {
              if (slab == Slabs - 1 && nth == 0) scales_.fetch();
              if (slab == Slabs - 1 && nth == kFetched - 1) fetched = scales_.template take<Runs>();
            });
            if (k_block + nth + 1 >= k_blocks) break;
          }
        }
        scales_.open_next_tile();  // The epilogue hides its loads.
      }
    };

    if (!has_block_scales(params_.problem)) {
      run_k_blocks([](int) { return Scales<1>{.of_rows = {{1, 1}, {1, 1}}}; }, k_blocks);
    } else if (!C.wide && params_.problem.gate.layout == Gate::Layout::kHalves) {
      run_scaled_k_blocks.template operator()<2>();
    } else {
      run_scaled_k_blocks.template operator()<1>();
    }
  }

  /// A small tile may have no other consumer to fill the gaps, so it keeps two k-blocks in flight.
  template <bool AIsE4M3, bool BIsE4M3, class ScalesOf>
  TW_DEVICE void run_two_k_blocks(ScalesOf scales_of, int nth, Accumulators<C>& acc) {
    Accumulator<kColumns> partials[2];
    int slots[2];
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      const Operands operands = operands_of(0);
      stages_.wait_until_full();
      ptx::discard(partials[i].values);
      start<AIsE4M3, BIsE4M3>(operands, partials[i]);
      slots[i] = stages_.slot();
      stages_.advance();
    }
    const auto first = scales_of(nth);
    finish<1>(partials[0]);
    stages_.release(slots[0]);
    promote(partials[0], first, 0, acc);
    const auto second = scales_of(nth + 1);
    finish<0>(partials[1]);
    stages_.release(slots[1]);
    promote(partials[1], second, 0, acc);
  }

  template <int Runs>
  static TW_DEVICE void promote(Accumulator<kColumns>& partial, Scales<Runs> scales, int slab,
                                Accumulators<C>& acc) {
    partial.for_each([&](float value, int half, int i) {
      acc.at(half, (slab * partial.kPerRow) + i) += value * scales.at(slab, half, i);
    });
    ptx::pin(reinterpret_cast<float (&)[kColumns / 2]>(acc.values[slab * kColumns / 2]));
  }

  [[nodiscard]] TW_DEVICE Operands operands_of(int slab) const {
    return {.a = stages_.a().nth(C.wide ? 0 : slab, 2 * kSubtileBytes),
            .b = stages_.b().nth(C.wide ? slab : 0, 2 * kSubtileBytes)};
  }

  template <bool AIsE4M3, bool BIsE4M3>
  static TW_DEVICE void start(const Operands& of, Accumulator<kColumns>& partial) {
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < 4; ++step) {
      ptx::Wgmma<kColumns>::template issue_float8<AIsE4M3, BIsE4M3>(
          partial.values, of.a.at(32 * step), of.b.at(32 * step), step > 0);
    }
    ptx::wgmma_commit();
  }

  /// The tile has no rows for this consumer, which must still release every stage.
  TW_DEVICE void stand_by(int k_blocks) {
    TW_NO_UNROLL for (int k_block = 0; k_block < k_blocks; ++k_block) {
      stages_.wait_until_full();
      // With no wgmma to hold them together, a slow warp could miss a whole lap of the ring.
      ptx::named_sync(1 + warp_tile_.consumer, kWarpgroupThreads);
      stages_.release(stages_.slot());
      stages_.advance();
    }
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  ConsumerStages stages_;
  BlockScales<C> scales_;
};

}  // namespace tilewright::cuda::hopper_gemm
