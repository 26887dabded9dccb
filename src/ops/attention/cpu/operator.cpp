// Cuts an attention problem into tiles, and deals them to threads as those come free.
#include <omp.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/floats.h"
#include "core/host_device.h"
#include "ops/attention/cpu/tile.h"
#include "cpu/rows.h"
#include "cpu/run.h"

namespace tilewright::cpu {
namespace {

/// Tall tiles convert K and V least often, but every thread needs a few tiles.
int tile_rows_for(const AttentionProblem& problem, int threads) {
  int rows = kMaxTileRows;
  while (threads > 1 && rows > kMaxPanelRows && total_rows(problem) < 4.0 * threads * rows)
    rows /= 2;
  return rows;
}

/// Takes tiles until none is left. Tickets only rise, so each thread passes over the requests once.
void work(const AttentionProblem& problem, const Kernels& kernels, std::int64_t tile_rows,
          std::atomic<std::int64_t>& tickets, float* scratch) {
  std::int64_t ticket = tickets++;
  std::int64_t first = 0;
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Request request = problem.request(batch);
    const std::int64_t rows = std::int64_t{request.q_len} * problem.group_size();
    const std::int64_t tiles = ceil_div(rows, tile_rows);
    const std::int64_t end = first + (tiles * problem.kv_heads);
    for (; ticket < end; ticket = tickets++) {
      // Late causal tiles are the longest, so they go first.
      const std::int64_t first_row = (tiles - 1 - ((ticket - first) % tiles)) * tile_rows;
      const Tile tile{
          .batch = batch,
          .kv_head = static_cast<int>((ticket - first) / tiles),
          .request = request,
          .first_row = first_row,
          .rows = static_cast<int>(min(tile_rows, rows - first_row)),
      };
      attend(problem, kernels, tile, scratch);
    }
    first = end;
  }
}

void clear_rows(const AttentionProblem& problem, const Kernels& kernels, Range rows) {
  static constexpr std::array<float, kMaxValueDim> kZeros{};
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int head = 0; head < problem.heads; ++head) {
      kernels.write(kZeros.data(),
                    row_of(problem.out, problem.out.offset(0, head, row), problem.value_dim));
      if (problem.lse.data != nullptr) {
        host::store(problem.lse, problem.lse.offset(0, head, row),
                    -std::numeric_limits<double>::infinity());
      }
    }
  }
}

}  // namespace

std::size_t attention_workspace_size(const AttentionProblem& problem, const Target& target) {
  return (threads_for(problem, target) * scratch_floats(problem) * sizeof(float)) + kCacheLine;
}

void run(const AttentionProblem& problem, const Kernels& kernels, const Launch& launch) {
  if (problem.layout != KvLayout::kDense) {
    const Range used = problem.used_rows();
    clear_rows(problem, kernels, {.begin = 0, .end = used.begin});
    clear_rows(problem, kernels, {.begin = used.end, .end = problem.q_rows});
  }

  const int threads = threads_for(problem, launch.target);
  float* scratch = aligned_floats(launch.workspace, threads * scratch_floats(problem));
  std::atomic<std::int64_t> tickets = 0;
#pragma omp parallel num_threads(threads) default(none) \
    shared(problem, kernels, threads, tickets, scratch)
  work(problem, kernels, tile_rows_for(problem, threads), tickets,
       scratch + (omp_get_thread_num() * scratch_floats(problem)));
}

}  // namespace tilewright::cpu
