// How finely to split keys among workers, and which queue a request joins. Time is counted in
// blocks: what one worker takes for one block of keys. Pure arithmetic, tested on the host.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/plan.h"

namespace tilewright::cuda::hopper {

/// A request before any split.
struct Demand {
  int tiles = 0;    ///< Of all groups.
  int longest = 0;  ///< Blocks in its longest tile.
  int rows = 0;     ///< Of all groups.
  float blocks = 0;
  bool decodes = false;  ///< It has so few rows that memory sets its pace.

  Demand() = default;
  TW_HOST_DEVICE Demand(const Tiling& tiling, const Request& request) {
    const int group_tiles = tiling.tiles_of(request);
    if (group_tiles == 0) return;
    const int first = tiling.tile(request, 0, 0, 0).blocks;
    const int last = tiling.tile(request, 0, 0, group_tiles - 1).blocks;
    tiles = group_tiles * tiling.groups.value();
    longest = max(first, last);
    rows = tiling.rows_of(request) * tiling.groups.value();
    blocks = static_cast<float>(tiles) * static_cast<float>(first + last) / 2;
    decodes = tiling.rows_of(request) <= kStripRows;
  }
};

/// A rule that splits each request.
struct Splitting {
  static constexpr int kNever = kMaxLength;

  /// The fewest blocks in a share under batch_invariant: fewer would slow large batches down.
  static constexpr int kInvariantChunk = 4;

  int chunk = kNever;  ///< The most blocks in a share,
  int limit = kNever;  ///< unless there would be more shares than this.
  bool splits_prefill = true;

  /// Looks at nothing but the request. One long request still fills the card.
  static TW_HOST_DEVICE Splitting invariant(const Tiling& tiling, int workers) {
    return {.chunk = kInvariantChunk,
            .limit = max(workers / tiling.groups, 1),
            .splits_prefill = false};
  }

  /// The rules that are tried otherwise: no split, then shares of a worker's fair part of all
  /// blocks, of half of that, and of a quarter.
  static constexpr int kCandidates = 4;
  static TW_HOST_DEVICE Splitting candidate(int index, float fair_part) {
    if (index == 0) return {};
    constexpr float kSlack = 1.04F;  // Or rounding up the shares would spill into a new round.
    const float chunk = min(fair_part * kSlack / static_cast<float>(1 << (index - 1)), 1e9F);
    return {.chunk = max(static_cast<int>(chunk) + 1, 2)};
  }

  [[nodiscard]] TW_HOST_DEVICE int shares(const Demand& demand) const {
    if (demand.longest <= chunk || !(demand.decodes || splits_prefill)) return 1;
    return min(ceil_div(demand.longest, chunk), limit);
  }
};

/// What a rule makes of some requests.
struct Outcome {
  float items = 0;
  float longest = 0;
  std::int64_t partial_rows = 0;

  static TW_HOST_DEVICE Outcome of(const Demand& demand, const Splitting& splitting) {
    const int shares = splitting.shares(demand);
    return {.items = static_cast<float>(demand.tiles) * static_cast<float>(shares),
            .longest = static_cast<float>(ceil_div(demand.longest, shares)),
            .partial_rows = shares > 1 ? std::int64_t{demand.rows} * shares : 0};
  }

  friend TW_HOST_DEVICE Outcome operator+(const Outcome& a, const Outcome& b) {
    return {.items = a.items + b.items,
            .longest = max(a.longest, b.longest),
            .partial_rows = a.partial_rows + b.partial_rows};
  }

  /// Of the whole launch, given the fair part.
  [[nodiscard]] TW_HOST_DEVICE float time(float fair_part, int workers) const {
    constexpr float kItemOverhead = 0.25F;
    constexpr float kMergeOverhead = 1.0F;
    constexpr float kPartialRowsInABlock = 64;
    constexpr float kShortestLastRound = 0.6F;  // Few workers have the memory, or the power, alone.

    const float rounds = items / static_cast<float>(workers);
    const auto whole = static_cast<float>(static_cast<int>(rounds));
    const float last = rounds == whole ? 0 : max(rounds - whole, kShortestLastRound);
    const float item = (fair_part / max(rounds, 1e-9F)) + kItemOverhead;
    const float merge = static_cast<float>(partial_rows) / kPartialRowsInABlock;
    return max((whole + last) * item, longest) +
           (partial_rows > 0 ? kMergeOverhead + (merge / static_cast<float>(workers)) : 0);
  }
};

/// All of a request's entry but the counts of those before it.
TW_HOST_DEVICE PlannedRequest plan_request(const Request& request, const Demand& demand,
                                           const Splitting& splitting, float fair_part) {
  const int shares = splitting.shares(demand);
  const bool is_long = static_cast<float>(3 * demand.longest) > fair_part * static_cast<float>(shares);
  return {.request = request,
          .queue = is_long ? kLongQueue : demand.decodes ? kDecodeQueue : kPrefillQueue,
          .items = demand.tiles * shares,
          .shares = shares};
}

TW_HOST_DEVICE Counts counts_of(const PlannedRequest& planned, const Demand& demand) {
  Counts counts;
  TW_UNROLL for (int queue = 0; queue < kQueues; ++queue) {
    counts.items[queue] = queue == planned.queue ? planned.items : 0;
  }
  counts.split_rows = planned.shares > 1 ? demand.rows : 0;
  counts.partial_rows = counts.split_rows * planned.shares;
  return counts;
}

}  // namespace tilewright::cuda::hopper
