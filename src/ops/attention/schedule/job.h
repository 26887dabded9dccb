// The arguments that the planner, an attention kernel and the combine kernel have in common.
#pragma once

#include <cstdint>

#include "ops/attention/problem.h"
#include "ops/attention/schedule/prefixes.h"
#include "ops/attention/schedule/split_kv.h"

namespace tilewright::cuda {
struct Denominator;
}

namespace tilewright::cuda::schedule {

/// The results of KV splits, each normalised over its own keys.
struct Partials : PartialRoom {
  float* values = nullptr;              ///< [rows, value_dim]
  Denominator* denominators = nullptr;  ///< [rows]
};

/// A worker is a persistent CTA, or a cluster of them, that takes one tile after another.
struct Job {
  AttentionProblem problem;
  Tiling tiling;
  int workers = 0;  ///< In the attention kernel.
  Plan* plan = nullptr;
  Partials partials;
  PrefixRule prefix_rule;
  std::uint64_t token = 0;  ///< The value that marks the plan's tile counter as open.
};

}  // namespace tilewright::cuda::schedule
