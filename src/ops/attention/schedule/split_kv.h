// How finely to split keys among workers, and which queue a request joins. Every instruction here
// delays a launch's first load, so the rules are closed forms with no integer division.
#pragma once

#include "ops/attention/schedule/plan.h"

namespace tilewright::cuda::hopper {

/// The work of some requests, before any split.
struct Load {
  float tiles = 0;
  float blocks = 0;
  float longest_decode = 0;  ///< In blocks.

  friend TW_HOST_DEVICE Load operator+(const Load& a, const Load& b) {
    return {.tiles = a.tiles + b.tiles,
            .blocks = a.blocks + b.blocks,
            .longest_decode = max(a.longest_decode, b.longest_decode)};
  }
};

/// One request, before any split.
struct Demand {
  int tiles = 0;         ///< Of all groups.
  int rows = 0;          ///< Of all groups.
  int longest = 0;       ///< Blocks in its longest tile, but for alignment.
  bool decodes = false;  ///< It has so few rows that memory sets its pace.
  Load load;

  TW_HOST_DEVICE Demand(const Tiling& tiling, const Request& request)
      : tiles(tiling.tiles_of(request) * tiling.groups.value()),
        rows(tiling.rows_of(request) * tiling.groups.value()),
        longest(tiling.blocks_over(tiling.most_keys(request))),
        decodes(tiling.rows_of(request) <= kStripRows) {
    const int shortest = decodes ? longest : tiling.blocks_over(tiling.keys_of(request, 0).end);
    load.tiles = static_cast<float>(tiles);
    load.blocks = load.tiles * static_cast<float>(longest + min(shortest, longest)) / 2;
    load.longest_decode = decodes && tiles > 0 ? static_cast<float>(longest) : 0;
  }
};

/// A rule that splits each request's keys in proportion to their number.
struct Splitting {
  /// The most rounds of items that fine shares come to. They are about half as many.
  static constexpr int kFineRounds = 6;

  // Smaller shares would cost more to merge than they save.
  static constexpr int kLeastDecodeBlocks = 2;
  static constexpr int kLeastFineBlocks = 4;
  static constexpr int kLeastPrefillBlocks = 8;
  static constexpr int kFewRows = 1536;  ///< So few are as cheap to merge as those of decode.

  /// Under batch_invariant: the keys in a share, and the most partial rows for one request.
  static constexpr float kInvariantKeys = 512;
  static constexpr int kInvariantRows = 2048;

  float decode_density = 0;  ///< Shares for each block.
  float fine_density = 0;    ///< Also for decode, which takes whichever gives more.
  float prefill_density = 0;
  int limit = kMaxLength;
  float most_rows = kMaxLength;  ///< Partial ones, for a request.

  /// Looks at nothing but the request. One long request still fills the card.
  static TW_HOST_DEVICE Splitting invariant(const Tiling& tiling, int workers) {
    return {.decode_density = static_cast<float>(tiling.keys.value()) / kInvariantKeys,
            .limit = max(workers / tiling.groups, 1),
            .most_rows = kInvariantRows};
  }

  /// Shares are about a worker's fair part of the load, so that a small launch becomes one round.
  /// Decode is cut finer if a few workers would then still be busy while the others are done.
  static TW_HOST_DEVICE Splitting balanced(const Load& load, int workers, int fine_rounds) {
    const float density = quick_quotient(static_cast<float>(workers), max(load.blocks, 1.0F));
    const int tiles = static_cast<int>(min(load.tiles, static_cast<float>(kMaxLength)));
    int stragglers = 0;
    TW_UNROLL for (int rounds = 1; rounds < kFineRounds; ++rounds) {
      if (tiles >= rounds * workers) stragglers = tiles - (rounds * workers);
    }
    const bool ends_idle = stragglers > 0 && 5 * stragglers < 2 * workers;
    // Shares of nearly two fair parts are common once tiles are over half as many as workers.
    const bool runs_over = 2 * tiles > workers && load.longest_decode * density > 1.2F;
    return {
        .decode_density = density,
        .fine_density = ends_idle || runs_over ? density * static_cast<float>(fine_rounds) / 2 : 0,
        .prefill_density = density};
  }

  /// The most partial rows that balanced() makes. An average prefill tile is at least half as long
  /// as the longest, and rounding adds up to a third.
  static constexpr int most_partial_rows(int workers, int fine_rounds, int tile_rows) {
    return (workers + (workers / 32) + 1) * max(fine_rounds * kStripRows, 3 * tile_rows);
  }

  [[nodiscard]] TW_HOST_DEVICE int shares(int blocks, bool decodes, int rows) const {
    const auto at = [&](float density, float rounding, int most) {
      const float wanted = (static_cast<float>(blocks) * density * 1.001F) + rounding;
      return min(static_cast<int>(min(wanted, float{kMaxLength})), most);
    };
    const int most_of_prefill =
        rows <= kFewRows ? blocks / kLeastDecodeBlocks : blocks / kLeastPrefillBlocks;
    const int wanted = decodes ? max(at(decode_density, 0, blocks / kLeastDecodeBlocks),
                                     at(fine_density, 0.9F, blocks / kLeastFineBlocks))
                               : at(prefill_density, 0.5F, most_of_prefill);
    const auto room =
        static_cast<int>(quick_quotient(most_rows + 0.5F, static_cast<float>(max(rows, 1))));
    return max(min(wanted, min(room, limit)), 1);
  }
};

/// The workspace for partial results.
struct PartialRoom {
  int rows = 0;         ///< With none, nothing is split.
  int fine_rounds = 1;  ///< The most that they allow.
};

TW_HOST_DEVICE Splitting choose_splitting(const Tiling& tiling, const Load& load, int workers,
                                          const PartialRoom& room, bool batch_invariant) {
  if (room.rows == 0) return {};
  return batch_invariant ? Splitting::invariant(tiling, workers)
                         : Splitting::balanced(load, workers, room.fine_rounds);
}

/// All of a request's entry but the counts of those before it.
TW_HOST_DEVICE PlannedRequest plan_request(const Request& request, const Demand& demand,
                                           const Splitting& splitting, const Load& load,
                                           int workers) {
  const int shares = splitting.shares(demand.longest, demand.decodes, demand.rows);
  // Long is more than a third of a worker's fair part.
  const bool is_long = static_cast<float>(demand.longest) * static_cast<float>(3 * workers) >
                       load.blocks * static_cast<float>(shares);
  const Queue by_kind = demand.decodes ? kDecodeQueue : kPrefillQueue;
  return {.request = request,
          .queue = is_long ? kLongQueue : by_kind,
          .items = demand.tiles * shares,
          .shares = shares};
}

TW_HOST_DEVICE Counts counts_of(const PlannedRequest& planned, const Demand& demand) {
  Counts counts;
  counts.set(planned.queue, planned.items);
  counts.split_rows = planned.shares > 1 ? demand.rows : 0;
  counts.partial_rows = counts.split_rows * planned.shares;
  return counts;
}

}  // namespace tilewright::cuda::hopper
