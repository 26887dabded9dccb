#include "ops/gemm/schedule/plan.h"

#include <cmath>

namespace tilewright::cuda::gemm_schedule {

namespace {

/// Gives the helpers so much of K that their last partials are stored when the owners need them.
void split_last_wave(PersistentOrder& order, int k_blocks, const Limits& limits) {
  const int tiles = order.whole_tiles % limits.workers;
  if (tiles == 0) return;
  const int splits = min(min(limits.splits, max(limits.workers / tiles, 2)), k_blocks / 2);
  if (splits < 2) return;
  const int partials = tiles * (splits - 1);
  const int turns = ceil_div(partials, limits.workers - tiles);
  const double lost = turns > 1 ? turns * limits.turn : limits.head_start;
  const auto even = static_cast<int>(std::lround((k_blocks - lost) / (turns + splits - 1)));
  if (turns > kMostTurns || (turns > 1 && even < 2)) return;

  order.whole_tiles -= tiles;
  order.split_tiles = tiles;
  order.splits = splits;
  order.helpers = ceil_div(partials, turns);
  order.helper_k_blocks = clamp(even, 1, k_blocks / splits);
  order.workers = order.whole_tiles > 0 ? limits.workers : order.helpers + tiles;
}

}  // namespace

PersistentOrder plan_dense(const Tiling& tiling, int batch, int rows, const Limits& limits) {
  const int tiles = batch * tiling.count(rows);
  // The fewest workers that need no more waves than all of them would.
  PersistentOrder order{.workers = ceil_div(tiles, ceil_div(tiles, limits.workers)),
                        .gemm_tiles = Divisor(tiling.count(rows)),
                        .whole_tiles = tiles};
  split_last_wave(order, tiling.k_blocks, limits);
  order.first_raster = {.items = min(tiling.raster_tiles.value(), order.whole_tiles),
                        .raster_height = Divisor(tiling.raster_height),
                        .rows = rows,
                        .height = tiling.height(rows)};
  return order;
}

int grouped_workers(const Tiling& tiling, int groups, int rows, int most_workers) {
  // Each group that has rows may end in one more row of tiles, partly filled.
  return min(tiling.count(rows) + (min(groups, rows) * tiling.column_tiles), most_workers);
}

}  // namespace tilewright::cuda::gemm_schedule
