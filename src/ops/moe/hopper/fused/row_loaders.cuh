// The warps that bring a tile's rows: its tokens, or its hidden values. Other workers write those,
// so these warps may have to wait for them.
#pragma once

#include "cuda/tile/row_gather.cuh"
#include "ops/moe/hopper/fused/experts.cuh"
#include "ops/moe/hopper/fused/progress.cuh"

namespace tilewright::cuda::fused_moe {

/// Calls load(tile, its product, row_of) once a tile's rows exist. row_of(i) is a row of a.
template <class Load>
TW_DEVICE void for_each_ready_tile(const Params& params, Load load) {
  for (unsigned n = 0;; ++n) {
    const Tile tile = barriers().take(n);
    if (tile.rows == 0) return;
    if (tile.product == kDown) {
      wait_for(params.progress->up_tiles_done[tile.expert],
               params.tilings[kUp].count(Experts(params).rows(tile.expert)));
    }
    if (n == 0) wait_for(params.progress->runs_done, params.runs);
    const GemmProblem& product = params.products[tile.product];
    load(tile, product,
         [&](int i) { return tile.product == kUp ? product.a_rows[tile.row + i] : tile.row + i; });
  }
}

template <class C>
TW_DEVICE void gather_rows(const Params& params, int turn) {
  using Gather = RowGather<kGatherers, ceil_div(C::kMostRows, 32 * kGatherers)>;
  Stages stages(params);
  for_each_ready_tile(params, [&](const Tile& tile, const GemmProblem& product, auto row_of) {
    Gather gather({.data = product.a.data,
                   .pitch = static_cast<unsigned>(product.a.row) * C::kInputBytes,
                   .length = product.k * C::kInputBytes},
                  turn, tile.rows, row_of);
    TW_NO_UNROLL for (int left = params.tilings[tile.product].k_blocks; left > 0; --left) {
      stages.wait_until_empty();
      gather.copy_next(stages.rows());
      stages.rows_full().arrive_after_copies();
      stages.advance();
    }
  });
}

/// Of each 16 rows, the four that a consumer's thread holds lie together among the factors.
TW_HOST_DEVICE constexpr int place_of_factor(int row) {
  return (row & ~14) | ((row & 6) << 1) | ((row & 8) >> 2);
}

/// For each k-block, slab and row, the row's block scale times the slab's.
template <class C>
TW_DEVICE void load_factors(const Params& params) {
  constexpr int kRuns = C::kMostRows / 32;
  const int lane = lane_index();
  Stages stages(params);
  for_each_ready_tile(params, [&](const Tile& tile, const GemmProblem& product, auto row_of) {
    const int k_blocks = params.tilings[tile.product].k_blocks;
    const int later_column = tile.product == kUp
                                 ? product.up_column(tile.column)
                                 : min(tile.column + kSlabColumns, product.columns - 1);
    int rows[kRuns];
    TW_UNROLL for (int run = 0; run < kRuns; ++run) {
      rows[run] = row_of(min((32 * run) + lane, tile.rows - 1));
    }

    float4 of_rows[kRuns] = {};  // The next four k-blocks'.
    float of_slabs = 0;          // Each half of the warp has 16 k-blocks' of one.
    TW_NO_UNROLL for (int k_block = 0; k_block < k_blocks; ++k_block) {
      const float* scales = static_cast<const float*>(product.a_scale.data) + k_block;
      TW_UNROLL for (int run = 0; run < kRuns; ++run) {
        if (k_block % 4 != 0 || 32 * run >= tile.rows) break;
        of_rows[run] = *reinterpret_cast<const float4*>(scales + (rows[run] * product.a_scale.mn));
      }
      if (k_block % 16 == 0) {
        of_slabs = product.b_scale.at(tile.expert, lane < 16 ? tile.column : later_column,
                                      min(k_block + (lane % 16), k_blocks - 1));
      }
      stages.wait_until_empty();
      TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        const float of_slab = __shfl_sync(kAllLanes, of_slabs, (16 * slab) + (k_block % 16));
        TW_UNROLL for (int run = 0; run < kRuns; ++run) {
          if (32 * run >= tile.rows) break;
          stages.factors(slab)[(32 * run) + place_of_factor(lane)] = of_rows[run].x * of_slab;
        }
      }
      TW_UNROLL for (float4& four : of_rows) four = {four.y, four.z, four.w, four.w};
      stages.rows_full().arrive();
      stages.advance();
    }
  });
}

}  // namespace tilewright::cuda::fused_moe
