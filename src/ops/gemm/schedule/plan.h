// Plans a persistent launch on the host: how many workers it has, and which tiles they split.
#pragma once

#include "ops/gemm/schedule/tiling.h"

namespace tilewright::cuda::gemm_schedule {

inline constexpr int kMostTurns = 32;  ///< A lane raises each flag.

/// What the GPU and the kernel allow.
struct Limits {
  int workers = 1;
  int splits = 1;
  double head_start = 0;  ///< The time that a split takes to store its partial, in k-blocks.
  double turn = 0;        ///< What a helper loses between two of its tiles, likewise.
};

/// For a batch of dense GEMMs, each of `rows` rows.
PersistentOrder plan_dense(const Tiling& tiling, int batch, int rows, const Limits& limits);

/// For groups that have `rows` rows between them, however those fall.
int grouped_workers(const Tiling& tiling, int groups, int rows, int most_workers);

}  // namespace tilewright::cuda::gemm_schedule
