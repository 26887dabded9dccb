// The consumers' mainloop for narrow weights. With few rows its pace is that of the instructions
// which widen them, and mma.sync needs the fewest others. Taller tiles take wgmma, whose A a
// Widener fills: one batch while the MMAs of the last one run.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "ops/gemm/hopper/skinny/sums.cuh"
#include "ops/gemm/narrow/promoting_mma.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Element, int Rows, class Policy>
class NarrowMainloop {
 public:
  TW_DEVICE NarrowMainloop(const Params& params, const Tile& tile, const Policy& policy, int warp)
      : params_(params), tile_(tile), policy_(policy) {
    const int in_run = lane_index() / 4;
    const Gate::Layout gate = params.problem.gate.layout;
    place_.first_line = 16 * warp;
    TW_UNROLL for (int run = 0; run < 2; ++run) {
      place_.in_b[run] = tile.column_of_b(params, warp, run);
      place_.in_table[run] = gate == Gate::Layout::kNone ? (16 * warp) + (8 * run) + in_run
                             : gate == Gate::Layout::kHalves
                                 ? (run * params.columns() / 2) + (8 * warp) + in_run
                                 : (16 * warp) + (2 * in_run) + run;
    }
  }

  TW_DEVICE void run(Accumulator<Rows>& products) {
    if constexpr (Rows <= kMaxPromotedRows) {
      products = {};
      narrow_gemm::with_format_and_span(
          params_.problem, params_.weights.format,
          [&]<Format kFormat, int Span>() { promote<kFormat, Span>(products); });
    } else {
      ptx::discard(products.values);
      narrow_gemm::with_format(params_.weights.format, [&]<Format kFormat>() {
        if constexpr (narrow_gemm::can_round<Element>(kFormat)) round<kFormat>(products);
      });
    }
  }

 private:
  using Format = narrow_gemm::Format;

  /// Calls add(stage, its number, look_ahead) on each k-block.
  template <class Reader, class Add>
  TW_DEVICE void loop(Reader& reader, Add add) {
    const auto look_ahead = [&](int number) {
      const KBlock block(params_, min(number, tile_.k_blocks.end - 1));
      reader.look_ahead(policy_.matrix_of_b(block.segment), block.first_k);
    };
    const int handoff = max(tile_.k_blocks.end - params_.handoff_k_blocks, tile_.k_blocks.begin);
    Stage stage;
    int number = tile_.k_blocks.begin;
    look_ahead(number);
    TW_NO_UNROLL do {
      if (number == handoff) ptx::pdl_launch_dependents();
      barriers().full[stage.slot].wait(stage.parity);
      add(stage, number, [&] { look_ahead(number + 1); });
      __syncwarp();
      barriers().empty[stage.slot].arrive(lane_index() == 0);
      stage.advance(params_);
    }
    while (++number < tile_.k_blocks.end);
  }

  template <Format kFormat, int Span>
  TW_DEVICE void promote(Accumulator<Rows>& products) {
    constexpr int kK = narrow_gemm::is_packed(kFormat) ? packed_block_k(Rows) : kBlockK;
    narrow_gemm::PromotingMma<Element, kFormat, Rows, kK, Span> mma(params_.problem,
                                                                    params_.weights, place_);
    loop(mma, [&](const Stage& stage, int number, auto look_ahead) {
      const int depth = params_.problem.k - KBlock(params_, number).first_k;
      mma.add(stage.start(params_), Rows, depth, products, look_ahead);
    });
  }

  template <Format kFormat>
  TW_DEVICE void round(Accumulator<Rows>& products) {
    constexpr int kBatch = Rows == kMaxRows ? 1 : 2;  // Chunks: as many as the registers allow.
    narrow_gemm::Widener<Element, kFormat, kBlockK> widener(params_.problem, params_.weights,
                                                            place_);
    loop(widener, [&](const Stage& stage, int number, auto look_ahead) {
      widener.read(stage.start(params_));
      look_ahead();
      const Descriptor a(ptx::shared_address(stage.a_panel(params_, 0)), 0);
      TW_UNROLL for (int first = 0; first < widener.kChunks; first += kBatch) {
        FragmentA<kChunkCodes> b[kBatch];
        TW_UNROLL for (int i = 0; i < kBatch; ++i) {
          b[i] = widener.rounded(first + i);
          ptx::pin(b[i].pairs);
        }
        ptx::wgmma_fence();
        TW_UNROLL for (int i = 0; i < 2 * kBatch; ++i) {
          const int step = (2 * first) + i;
          ptx::Wgmma<Rows>::template issue<kIsHalf<Element>, false>(
              products.values, b[i / 2].step(i % 2),
              a.nth(step / 4, Rows * kPanelRowBytes).at(step % 4 * 32),
              step > 0 || number > tile_.k_blocks.begin);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
      }
      finish<0>(products);
    });
  }

  const Params& params_;
  const Tile& tile_;
  const Policy& policy_;
  narrow_gemm::Place place_;
};

}  // namespace tilewright::cuda::skinny_gemm
