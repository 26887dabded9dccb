// Turns a Hopper kernel's Config into the numbers that schedule/ takes, within TMA's limits.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/operator.h"
#include "ops/attention/hopper/config.h"
#include "ops/attention/problem.h"
#include "ops/attention/schedule/schedule.h"

namespace tilewright::cuda::hopper {

/// PackGQA: how many query heads share the rows of a tile.
inline int pack_of(const Config& config, const AttentionProblem& problem) {
  const int group = problem.group_size();
  // A TMA box must hold whole queries, and the smallest box is a warp's 16 rows.
  return config.transport == Transport::kTma ? std::min(group & -group, 16) : group;
}

/// The longest run of keys that is sure to lie in one page, if KV blocks start at multiples of it.
inline int run_of_keys(const Config& config, const AttentionProblem& problem) {
  return std::gcd(problem.page_size, config.keys);
}

/// The keys in one TMA box, or 0 if that would be under the eight rows that the swizzle spans.
inline int box_keys_of(const Config& config, const AttentionProblem& problem) {
  if (config.gathers()) return 0;
  const bool crosses_pages =
      problem.layout == KvLayout::kPaged && problem.kv_rows > problem.page_size;
  const int keys = crosses_pages ? run_of_keys(config, problem) : config.keys;
  // A box wholly past a request's end costs no read, so a long page is cut into several.
  return keys < 8 ? 0 : crosses_pages && keys > 64 ? 32 : keys;
}

inline schedule::Schedule schedule_of(const Config& config, const AttentionProblem& problem,
                                      const Target& target) {
  const int key_alignment = problem.layout == KvLayout::kPaged ? run_of_keys(config, problem) : 1;
  const schedule::Tiling tiling = schedule::make_tiling(problem, config.rows(), config.keys,
                                                        pack_of(config, problem), key_alignment);
  const int workers = target.processors * config.ctas_per_sm / config.cluster;
  schedule::Schedule schedule(problem, tiling, workers,
                              /*can_split=*/config.transport != Transport::kTma);
  if (config.tcgen05) schedule.tiling.starts_low = false;
  // Blackwell's kernel is verified for every timing of its warps, which needs an order of tiles
  // that does not depend on timing. Only sorting them all then evens out the workers.
  if (config.tcgen05 && schedule.dynamic) {
    schedule.dynamic = false;
    schedule.order.sorted_groups = schedule.order.groups;
  }
  return schedule;
}

}  // namespace tilewright::cuda::hopper
