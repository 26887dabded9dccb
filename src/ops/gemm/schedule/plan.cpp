#include "ops/gemm/schedule/plan.h"

#include <cmath>

namespace tilewright::cuda::gemm_schedule {

Schedule plan_dense(const Tiling& tiling, int batch, int rows, const Limits& limits) {
  const int tiles = batch * tiling.count(rows);
  const int last_wave = tiles % limits.workers;
  const int k_blocks = tiling.k_blocks;
  const int splits =
      last_wave == 0 ? 1 : min(min(limits.splits, limits.workers / last_wave), k_blocks / 2);

  PersistentOrder order{.gemm_tiles = Divisor(tiling.count(rows)), .whole_tiles = tiles};
  if (splits > 1) {
    const auto even = static_cast<int>(std::lround((k_blocks - limits.head_start) / splits));
    order.whole_tiles -= last_wave;
    order.split_tiles = last_wave;
    order.splits = splits;
    order.k_blocks_per_split = clamp(even, 1, k_blocks / splits);
  }
  order.first_raster = {.items = min(tiling.raster_tiles.value(), order.whole_tiles),
                        .raster_height = Divisor(tiling.raster_height),
                        .rows = rows,
                        .height = tiling.height(rows)};
  if (splits > 1) return {.order = order, .workers = min(order.items(), limits.workers)};
  // The fewest workers that need no more waves than all of them would.
  return {.order = order, .workers = ceil_div(tiles, ceil_div(tiles, limits.workers))};
}

int grouped_workers(const Tiling& tiling, int groups, int rows, int most_workers) {
  // Each group that has rows may end in one more row of tiles, partly filled.
  return min(tiling.count(rows) + (min(groups, rows) * tiling.column_tiles), most_workers);
}

}  // namespace tilewright::cuda::gemm_schedule
