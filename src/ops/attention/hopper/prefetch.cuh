// What the planner's threads prefetch into L2 while, under PDL, the previous kernel still runs.
// Nothing can go stale in L2, so a wrong guess costs only time.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/params.h"

namespace tilewright::cuda::hopper {

inline constexpr int kCacheLine = 128;

/// Prefetches the page table, a cache line for each thread of the launch.
TW_DEVICE void prefetch_table(const AttentionProblem& problem) {
  const Indices& table = problem.block_table;
  const std::int64_t bytes = problem.batch * table.row * (table.wide ? 8 : 4);
  const unsigned offset = ((threadIdx.x * gridDim.x) + blockIdx.x) * kCacheLine;
  if (offset < bytes) ptx::prefetch(static_cast<const std::byte*>(table.data) + offset);
}

/// Prefetches the keys and values that a decode tile needs first, a thread to each key. Later reads
/// queue behind these, which costs least if the tile is long and is its worker's only one.
template <Config C>
TW_DEVICE void prefetch_keys(const Params& params, const Tile& tile,
                             const schedule::Counts& counts) {
  constexpr int kBytes = C.reads_float8() ? 1 : 2;
  constexpr int kKeyBytes = (C.dim + (C.values_in_keys ? 0 : C.value_dim)) * kBytes;
  const AttentionProblem& problem = params.problem;
  const int most = (counts.total() <= params.workers ? 192 : 48) * 1024 / kKeyBytes;
  const bool decodes = params.tiling.rows_of(tile.request) <= kWarpgroupTileRows;
  const int keys = decodes ? min(tile.keys.size() / 2, most) : 0;

  TW_NO_UNROLL for (auto i = static_cast<int>(threadIdx.x); i < keys;
                    i += schedule::kPlannerThreads) {
    const int key = tile.keys.end - 1 - i;
    int page = problem.layout == KvLayout::kDense ? tile.request_index : 0;
    int row = tile.request.kv_start + key;
    if (problem.layout == KvLayout::kPaged) {
      page = max(problem.page(tile.request_index, key / params.page_size), 0);
      row = key % params.page_size;
    }
    const auto fetch = [&](const Strided& tensor, int columns) {
      const std::byte* start = static_cast<const std::byte*>(tensor.data) +
                               (tensor.offset(page, tile.kv_head, row) * kBytes);
      TW_NO_UNROLL for (int byte = 0; byte < columns * kBytes; byte += kCacheLine) {
        ptx::prefetch(start + byte);
      }
    };
    fetch(problem.k, problem.dim);
    if constexpr (!C.values_in_keys) fetch(problem.v, problem.value_dim);
  }
  __syncwarp();
}

}  // namespace tilewright::cuda::hopper
