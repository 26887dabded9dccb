// The tile scheduler: one warp that publishes which tile comes next, so that dense and grouped
// GEMMs share their loaders and mainloop. Dense tiles are scheduled statically, by each CTA.
// Grouped ones are scheduled dynamically, by a cluster's first CTA.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/tile_counter.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/schedule/group_walk.cuh"

namespace tilewright::cuda::hopper_gemm {

using GroupWalk = gemm_schedule::GroupWalk<Params>;

/// It reads no memory, and so need not wait for the previous kernel (PDL).
TW_DEVICE void schedule_dense(const Params& params) {
  if (lane_index() != 0) return;
  for (int n = 0;; ++n) {
    const int item = worker_index(params) + (n * params.workers);
    const Tile tile = params.order.at(params.tiling, params.problem.rows, item);
    barriers().publish(n, tile, /*cluster=*/1);
    if (tile.rows == 0) return;
  }
}

/// The tile to prefetch, for a whole warp. It is only a guess, as the previous kernel still runs
/// and may yet change the offsets of groups.
TW_DEVICE Tile guess_first_tile(const Params& params) {
  return params.problem.grouped ? GroupWalk(params).find(worker_index(params))
                                : barriers().wait_for_tile(0);
}

/// Fills the rows around wrong offsets with NaN. All the schedulers' warps share them out.
TW_DEVICE void poison_rows(const Params& params, Range rows) {
  const Matrix& out = params.problem.out;
  const int bytes = size_of(out.dtype);
  TW_NO_UNROLL for (int row = rows.begin + worker_index(params); row < rows.end;
                    row += params.workers) {
    TW_NO_UNROLL for (int column = lane_index(); column < params.problem.out_columns();
                      column += 32) {
      auto* value = static_cast<std::uint8_t*>(out.data) + (out.offset(0, row, column) * bytes);
      TW_NO_UNROLL for (int i = 0; i < bytes; ++i) value[i] = nan_bits(bytes) >> (8 * i);
    }
  }
}

/// Stands in for the tile counter, and deals tiles to the workers in turn. Blackwell's kernel is
/// verified for every timing of its warps, which needs an order that does not depend on timing.
struct RoundRobin {
  int number, workers;

  TW_DEVICE void open() const {}
  TW_DEVICE void join() const {}
  TW_DEVICE int next() { return number += workers; }
  TW_DEVICE void leave() const {}
};

template <Config C>
TW_DEVICE auto tile_counter_for(const Params& params) {
  if constexpr (C.tcgen05) {
    return RoundRobin{.number = worker_index(params), .workers = params.workers};
  } else {
    return TileCounter(*params.tile_counter, params.token, params.workers);
  }
}

/// Tiles differ in height, so a worker takes its next one from the tile counter only when it is
/// about to need it. That also keeps neighbouring tiles close in time, and their operands in L2.
template <Config C>
TW_DEVICE void schedule_groups(const Params& params) {
  if (cta_rank(params) != 0) return;
  auto tile_counter = tile_counter_for<C>(params);
  ptx::pdl_wait();
  ptx::invalidate_l1();  // The loaders' guesses may have left stale offsets there.

  const Boundaries groups = params.problem.groups();
  const Damage damage = params.problem.checks_offsets() ? warp_find_damage(groups) : Damage{};
  GroupWalk walk(params, damage);
  int n = 0;
  for (int number = worker_index(params);; number = tile_counter.next()) {
    const Tile tile = walk.find(number);
    if (lane_index() == 0) barriers().publish(n, tile, params.shape.cluster);
    if (n == 0) {
      tile_counter.open();
      tile_counter.join();
    }
    if (tile.rows == 0) break;
    barriers().tile_wanted.wait(n++ % 2);
  }
  tile_counter.leave();
  if (damage.exists()) [[unlikely]] {
    poison_rows(params, groups.rows_of(damage.first, damage));
  }
  barriers().wait_for_readers(n);
}

}  // namespace tilewright::cuda::hopper_gemm
