// The portable GEMM for narrow weights: eight warps run a PromotingMma, and four others keep a
// multistage cp.async pipeline full. They all meet once for each k-block.
//
// A warp takes 16 columns and 128 values of K at a time. In a tile of 128 columns all the warps lie
// side by side. In a narrower one they split each k-block, so that a GEMM of few rows still fills
// every SM.
#pragma once

#include <cstddef>
#include <iterator>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "ops/gemm/narrow/promoting_mma.cuh"
#include "ops/gemm/portable/epilogue.cuh"
#include "ops/gemm/portable/narrow_loader.cuh"

namespace tilewright::cuda::portable_gemm {

TW_DEVICE narrow_gemm::Place place_of_warp(const NarrowPlan& plan, const Tile& tile) {
  const auto line = static_cast<int>(threadIdx.x / 32 * 16);
  narrow_gemm::Place place{.first_line = line, .first_k = line / plan.tile_columns * kWarpK};
  TW_UNROLL for (int half = 0; half < 2; ++half) {
    place.in_table[half] = (line % plan.tile_columns) + fragment_row(lane_index(), half);
    place.in_b[half] = plan.column_of_b(tile, place.in_table[half]);
  }
  return place;
}

template <int Rows, bool Packed>
TW_DEVICE void load_stages(const NarrowPlan& plan, const Tile& tile, std::byte* stages) {
  constexpr int kStages = narrow_stages(Rows, Packed);
  const int k_blocks = narrow_gemm::kept(ceil_div(plan.problem.k, plan.block_k));
  NarrowLoader<Rows, Packed> loader(plan, tile);
  loader.prefetch(min(k_blocks, kStages - 1));
  ptx::pdl_wait();
  int slot = 0;
  TW_NO_UNROLL for (int ahead = 0; ahead < k_blocks + kStages - 1; ++ahead) {
    if (ahead >= kStages - 1) {
      ptx::wait_for_copy_groups<kStages - 2>();
      ptx::cta_sync();  // The consumers' next stage is full, and their last one is empty.
    }
    if (ahead < k_blocks) loader.fetch_next(stages + (slot * plan.stage_bytes));
    // Any sooner, and the next kernel's CTAs would crowd onto whichever SMs have room.
    if (ahead == k_blocks) ptx::pdl_launch_dependents();
    ptx::close_copy_group();
    if (++slot == kStages) slot = 0;
  }
}

/// Leaves the warp's sums in `results`, which takes the place of the stages.
template <class Element, narrow_gemm::Format kFormat, int Span, int Rows>
TW_DEVICE void consume(const NarrowPlan& plan, const Tile& tile, Results<float, Rows>& results) {
  const auto* stages = reinterpret_cast<const std::byte*>(&results);
  const narrow_gemm::Place place = place_of_warp(plan, tile);
  narrow_gemm::PromotingMma<Element, kFormat, Rows, kWarpK, Span> mma(plan.problem, plan.weights,
                                                                      place);
  ptx::pdl_wait();
  mma.look_ahead(tile.batch, 0);
  Accumulator<Rows> totals = {};
  int slot = 0;
  TW_NO_UNROLL for (int k = 0; k < plan.problem.k; k += plan.block_k) {
    ptx::cta_sync();
    mma.add(stages + (slot * plan.stage_bytes), tile.rows, kWarpK, totals,
            [&] { mma.look_ahead(tile.batch, k + plan.block_k); });
    if (++slot == narrow_stages(Rows, narrow_gemm::is_packed(kFormat))) slot = 0;
  }

  ptx::named_sync(1, kConsumerThreads);
  TW_UNROLL for (int half = 0; half < 2; ++half) {
    const int column =
        (place.first_k / kWarpK * plan.tile_columns) + plan.place_of(place.in_table[half]);
    float* first = &results.acc[fragment_column(ptx::fresh_lane_index(), 0)][column];
    TW_UNROLL for (int i = 0; i < totals.kPerRow; ++i) {
      first[fragment_column(0, i) * std::size(results.acc[0])] = totals.at(half, i);
    }
  }
}

template <class Element, int Rows>
__global__ void __launch_bounds__(kNarrowThreads, Rows > 16 ? 1 : 2)
    narrow_kernel(const __grid_constant__ NarrowPlan plan) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& results = reinterpret_cast<Results<float, Rows>&>(memory);
  if (plan.problem.grouped) ptx::pdl_wait();  // Otherwise each role first works out its addresses.
  compute_tile(plan, results, [&](const Tile& tile) {
    if (threadIdx.x < kConsumerThreads) {
      narrow_gemm::with_format_and_span(plan.problem, plan.weights.format,
                                        [&]<narrow_gemm::Format kFormat, int Span>() {
                                          consume<Element, kFormat, Span>(plan, tile, results);
                                        });
    } else {
      plan.problem.packed() ? load_stages<Rows, /*Packed=*/true>(plan, tile, memory)
                            : load_stages<Rows, /*Packed=*/false>(plan, tile, memory);
    }
    add_parts(results, plan.tile_columns);
    return true;
  });
}

template <class Element>
auto narrow_kernel_with(int rows) {
  if (rows == 8) return narrow_kernel<Element, 8>;
  return rows == 16 ? narrow_kernel<Element, 16> : narrow_kernel<Element, 64>;
}

}  // namespace tilewright::cuda::portable_gemm
