// Everything that the host tells the fused expert layer's kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ops/moe/hopper/fused/plan.h"
#include "ops/moe/portable/choices.cuh"

namespace tilewright::cuda::fused_moe {

/// How workers share out the work and wait for each other, in a workspace that may hold anything.
/// Counts that are polled keep out of the cache line of those that are drawn from.
struct Progress {
  std::uint64_t open;  ///< A flag: the counts have been cleared.
  alignas(128) int tiles_taken;
  int runs_taken;
  alignas(128) int runs_done;
  int down_tiles_done;
  alignas(128) int up_tiles_done[kMaxExperts];
};

struct Sum {
  CombineProblem problem;
  int first_cached_row;
  Divisor spans;  ///< Of a token.
  int workers;    ///< Those that stay for it.
};

struct Params : Plan {
  Choices sort;
  GemmProblem products[2];
  Sum sum;
  Progress* progress;
  std::uint64_t token;     ///< What the raised flag holds.
  CUtensorMap weights[2];  ///< (k, column of the output, gate or up, expert)

  [[nodiscard]] TW_DEVICE int experts() const { return sort.problem.experts; }
};

}  // namespace tilewright::cuda::fused_moe
