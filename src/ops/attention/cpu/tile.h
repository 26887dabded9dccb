// One thread's unit of attention: some query rows of one request and KV head, against all the keys
// that they see. docs/kernels/cpu.md explains the layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/cpu/loops.h"
#include "ops/attention/problem.h"

namespace tilewright::cpu {

/// Enough rows to hide the cost of converting K and V, and few enough to stay in the L2 cache.
inline constexpr int kMaxTileRows = 4 * kMaxPanelRows;
inline constexpr int kKvBlockKeys = 128;

/// The query heads of a KV head share its keys, so they share tiles (PackGQA): row r is query
/// r / group_size of head r % group_size.
struct Tile {
  int batch, kv_head;
  Request request;
  std::int64_t first_row;  ///< A multiple of kMaxPanelRows.
  int rows;
};

/// Floats of scratch memory for any tile of the problem: a whole number of cache lines.
std::size_t scratch_floats(const AttentionProblem& problem);

/// A row's result depends on its request alone, and not on how its rows are cut into tiles.
void attend(const AttentionProblem& problem, const AttentionKernels& kernels, const Tile& tile,
            float* scratch);

}  // namespace tilewright::cpu
