// The consumer's mainloop. As in the large kernel, wgmma's A is 64 columns of b, and its B is all
// the rows of a.
//
// An RMS norm is x * weight / rms(x). The mainloop multiplies each stage of a by the weights, in
// place, and sums its squares on the way. The division is the same along a row of the output, so
// it waits for the epilogue, and no pass over a has to come first. That takes bf16's range.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"

namespace tilewright::cuda::skinny_gemm {

/// A thread's part of a tile. Eight neighbouring threads share the squares of every 16th row.
template <int Rows, int Subtiles>
struct Sums {
  Accumulator<Rows> products[Subtiles];
  float squares[Rows / 16];

  static TW_DEVICE int row_of_squares(int i) { return (16 * i) + static_cast<int>(threadIdx.x / 8); }
};

template <class Element, int Rows, Shape S>
class Mainloop {
 public:
  using TileSums = Sums<Rows, S.subtiles>;

  explicit TW_DEVICE Mainloop(const Params& params) : params_(params) {}

  TW_DEVICE void run(TileSums& sums, bool is_last_tile) {
    const int k_blocks = own_k_blocks(params_).size();
    const int handoff = is_last_tile ? max(k_blocks - params_.handoff_k_blocks, 0) : -1;
    TW_UNROLL for (float& squares : sums.squares) squares = 0.0F;
    TW_UNROLL for (auto& subtile : sums.products) ptx::discard(subtile.values);

    int k_block = 0;
    TW_NO_UNROLL do {
      if (k_block == handoff) ptx::pdl_launch_dependents();
      barriers().full[stage_.slot].wait(stage_.parity);
      if constexpr (!kIsHalf<Element>) {
        if (params_.problem.norm.exists()) weigh_rows(sums);
      }
      multiply(sums, /*add=*/k_block > 0);
      // Memory sets the pace, so a stage is worth more to the loaders than an overlap is to us.
      TW_UNROLL for (auto& subtile : sums.products) finish<0>(subtile);
      barriers().empty[stage_.slot].arrive(lane_index() == 0);
      stage_.advance(params_);
    }
    while (++k_block < k_blocks);
  }

 private:
  TW_DEVICE void multiply(TileSums& sums, bool add) const {
    const SharedLayout& shared = params_.shared;
    const Descriptor first(ptx::shared_address(stage_.start(params_)), 0);
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < 4 * S.panels(); ++step) {
      const Descriptor b = first.nth(step / 4, shared.panel_bytes);
      const Descriptor a = b.nth(1, shared.b_bytes);
      const int k_bytes = step % 4 * 32;
      TW_UNROLL for (int subtile = 0; subtile < S.subtiles; ++subtile) {
        ptx::Wgmma<Rows>::template issue<kIsHalf<Element>, false>(
            sums.products[subtile].values, b.at((subtile * kSubtile * kPanelRowBytes) + k_bytes),
            a.at(k_bytes), add || step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  TW_DEVICE void weigh_rows(TileSums& sums) const {
    const GemmProblem& problem = params_.problem;
    const auto chunk_of = [&](int panel, int row) -> Chunk<Element>& {
      std::byte* a =
          stage_.start(params_) + (panel * params_.shared.panel_bytes) + params_.shared.b_bytes;
      return reinterpret_cast<Chunk<Element>*>(a)[(8 * row) + ((threadIdx.x ^ row) % 8)];
    };
    if (TileSums::row_of_squares(0) < problem.rows) {
      float weights[S.panels()][kChunkSize];
      TW_UNROLL for (int panel = 0; panel < S.panels(); ++panel) {
        Chunk<Element>(chunk_of(panel, problem.rows)).to(weights[panel]);
        TW_UNROLL for (float& weight : weights[panel]) weight += problem.norm.weight_offset;
      }
      TW_UNROLL for (int i = 0; i < Rows / 16; ++i) {
        const int row = TileSums::row_of_squares(i);
        if (row >= problem.rows) break;
        float values[S.panels()][kChunkSize];
        TW_UNROLL for (int panel = 0; panel < S.panels(); ++panel) {
          Chunk<Element>(chunk_of(panel, row)).to(values[panel]);
        }
        TW_UNROLL for (int panel = 0; panel < S.panels(); ++panel) {
          TW_UNROLL for (int j = 0; j < kChunkSize; ++j) {
            sums.squares[i] = fmaf(values[panel][j], values[panel][j], sums.squares[i]);
            values[panel][j] *= weights[panel][j];
          }
          chunk_of(panel, row) = Chunk<Element>::from(values[panel]);
        }
      }
      ptx::fence_async_proxy();
    }
    sync_consumer();
  }

  const Params& params_;
  Stage stage_;
};

}  // namespace tilewright::cuda::skinny_gemm
