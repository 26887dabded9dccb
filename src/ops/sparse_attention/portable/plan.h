// How a query's lists become KV blocks, and how CTAs share those under split-KV.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "ops/sparse_attention/problem.h"

namespace tilewright::cuda::sparse {

inline constexpr int kBlockKeys = 32;
inline constexpr int kMostSplits = 32;  ///< The combine has a lane for each.

/// A query's two lists, end to end. Each starts a KV block, so a block has keys of one cache.
struct ListWalk {
  int length = 0, extra_length = 0;

  struct Entry {
    int list, index;
    bool counts;
  };

  [[nodiscard]] TW_HOST_DEVICE int blocks() const {
    return ceil_div(length, kBlockKeys) + ceil_div(extra_length, kBlockKeys);
  }

  /// Past the last block, no entry counts.
  [[nodiscard]] TW_HOST_DEVICE Entry entry(int block, int key) const {
    const int extra_block = block - ceil_div(length, kBlockKeys);
    const bool is_extra = extra_block >= 0;
    const int index = ((is_extra ? extra_block : block) * kBlockKeys) + key;
    return {is_extra ? 1 : 0, index, index < (is_extra ? extra_length : length)};
  }

  /// One split's blocks. They follow the lengths on the device, so short lists are shared out too.
  [[nodiscard]] TW_HOST_DEVICE Range share(int split, int splits) const {
    const int each = ceil_div(blocks(), splits);
    return {.begin = min(split * each, blocks()), .end = min((split + 1) * each, blocks())};
  }
};

/// The number of splits that ends soonest, for `tiles` tiles on a GPU that holds `room` CTAs.
inline int splits_for(const SparseAttentionProblem& problem, int tiles, int room) {
  constexpr int kMostWaves = 8;  // Bounds the workspace.
  constexpr int kStartUp = 3;    // Times are in KV blocks.
  constexpr int kCombine = 2;
  if (problem.batch_invariant) return 1;
  const int blocks = ListWalk{problem.lists[0].width, problem.lists[1].width}.blocks();
  const auto time_of = [&](int splits) {
    const auto waves = ceil_div<std::int64_t>(std::int64_t{tiles} * splits, room);
    return (waves * (kStartUp + ceil_div(blocks, splits))) +
           (splits > 1 ? kCombine + (splits / 8) : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= min(kMostSplits, kMostWaves * room / tiles); ++splits) {
    if (time_of(splits) < time_of(best)) best = splits;
  }
  return best;
}

}  // namespace tilewright::cuda::sparse
