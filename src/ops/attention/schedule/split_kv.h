// Split-KV (flash-decoding): into how many splits a request's keys are cut, and which queue it
// joins. Every instruction here delays a launch's first load, so the rules are closed forms with no
// integer division.
//
// A worker's fair part is the launch's KV blocks divided by the workers. A round is one work item
// for each worker.
#pragma once

#include <cstdint>

#include "ops/attention/schedule/plan.h"

namespace tilewright::cuda::schedule {

/// The work of some requests, before any split.
struct Workload {
  float tiles = 0;
  float kv_blocks = 0;
  float longest_decode = 0;  ///< In KV blocks.

  friend TW_HOST_DEVICE Workload operator+(const Workload& a, const Workload& b) {
    return {.tiles = a.tiles + b.tiles,
            .kv_blocks = a.kv_blocks + b.kv_blocks,
            .longest_decode = max(a.longest_decode, b.longest_decode)};
  }
};

/// The tiles and the work of one request, before any split.
struct Demand {
  int tiles = 0;         ///< Of all groups.
  int rows = 0;          ///< Of all groups.
  int longest = 0;       ///< KV blocks in its longest tile, ignoring key_alignment.
  bool decodes = false;  ///< It has so few rows that it is memory-bound.
  Workload workload;

  TW_HOST_DEVICE Demand(const Tiling& tiling, const Entry& entry) {
    const Request& request = entry.request;
    tiles = tiling.tiles_of(request) * tiling.groups.value();
    rows = tiling.rows_of(request) * tiling.groups.value();
    longest =
        tiling.kv_blocks_over(entry.is_prefix ? request.position(0) : tiling.most_keys(request));
    decodes = tiling.rows_of(request) <= kWarpgroupTileRows;
    const int shortest = decodes ? longest : tiling.kv_blocks_over(tiling.keys_of(request, 0).end);
    workload.tiles = static_cast<float>(tiles);
    workload.kv_blocks = workload.tiles * static_cast<float>(longest + min(shortest, longest)) / 2;
    workload.longest_decode = decodes && tiles > 0 ? static_cast<float>(longest) : 0;
  }
};

/// A rule that splits each request's keys in proportion to their number.
struct SplitRule {
  /// Fine splitting aims for half this many rounds, and rounding makes at most this many.
  static constexpr int kFineRounds = 6;

  // The fewest KV blocks in a split. Smaller splits would cost more to combine than they save.
  static constexpr int kLeastDecodeKvBlocks = 2;
  static constexpr int kLeastFineKvBlocks = 4;
  static constexpr int kLeastPrefillKvBlocks = 8;
  /// A prefill of at most this many rows is as cheap to combine as decode, and splits as finely.
  static constexpr int kFewRows = 1536;

  /// Under batch_invariant: the keys in a split, and the most partial rows for one request.
  static constexpr float kInvariantKeys = 512;
  static constexpr int kInvariantRows = 2048;

  float decode_density = 0;  ///< Splits for each KV block.
  float fine_density = 0;    ///< The same for fine splitting. Decode takes whichever gives more.
  float prefill_density = 0;
  int limit = INT16_MAX;
  float most_rows = kMaxLength;  ///< The most partial rows for one request.

  /// For batch_invariant: splits depend on the request alone. One long request still fills the GPU.
  static TW_HOST_DEVICE SplitRule invariant(const Tiling& tiling, int workers) {
    return {.decode_density = static_cast<float>(tiling.keys.value()) / kInvariantKeys,
            .limit = max(workers / tiling.groups, 1),
            .most_rows = kInvariantRows};
  }

  /// Splits are about a worker's fair part, so that a small launch becomes one round. Decode is
  /// split finely if a few workers would then still be busy while the others are done.
  static TW_HOST_DEVICE SplitRule balanced(const Workload& workload, int workers, int fine_rounds) {
    const float density =
        quick_quotient(static_cast<float>(workers), max(workload.kv_blocks, 1.0F));
    const int tiles = static_cast<int>(min(workload.tiles, static_cast<float>(kMaxLength)));
    int stragglers = 0;
    TW_UNROLL for (int rounds = 1; rounds < kFineRounds; ++rounds) {
      if (tiles >= rounds * workers) stragglers = tiles - (rounds * workers);
    }
    const bool ends_idle = stragglers > 0 && 5 * stragglers < 2 * workers;
    // Splits of nearly two fair parts are common once tiles are over half as many as workers.
    const bool runs_over = 2 * tiles > workers && workload.longest_decode * density > 1.2F;
    return {
        .decode_density = density,
        .fine_density = ends_idle || runs_over ? density * static_cast<float>(fine_rounds) / 2 : 0,
        .prefill_density = density};
  }

  /// The most partial rows that balanced() makes. An average prefill tile is at least half as long
  /// as the longest, and rounding adds up to a third.
  static constexpr int most_partial_rows(int workers, int fine_rounds, int tile_rows) {
    return (workers + (workers / 32) + 1) * max(fine_rounds * kWarpgroupTileRows, 3 * tile_rows);
  }

  [[nodiscard]] TW_HOST_DEVICE int splits(int kv_blocks, bool decodes, int rows) const {
    const auto at = [&](float density, float rounding, int most) {
      const float wanted = (static_cast<float>(kv_blocks) * density * 1.001F) + rounding;
      return min(static_cast<int>(min(wanted, float{kMaxLength})), most);
    };
    const int most_of_prefill =
        rows <= kFewRows ? kv_blocks / kLeastDecodeKvBlocks : kv_blocks / kLeastPrefillKvBlocks;
    const int wanted = decodes ? max(at(decode_density, 0, kv_blocks / kLeastDecodeKvBlocks),
                                     at(fine_density, 0.9F, kv_blocks / kLeastFineKvBlocks))
                               : at(prefill_density, 0.5F, most_of_prefill);
    const auto room =
        static_cast<int>(quick_quotient(most_rows + 0.5F, static_cast<float>(max(rows, 1))));
    return max(min(wanted, min(room, limit)), 1);
  }
};

/// The workspace for partial results.
struct PartialRoom {
  int rows = 0;         ///< With none, nothing is split.
  int fine_rounds = 1;  ///< The largest `fine_rounds` whose partial results fit `rows`.
};

TW_HOST_DEVICE SplitRule choose_split_rule(const Tiling& tiling, const Workload& workload,
                                           int workers, const PartialRoom& room,
                                           bool batch_invariant) {
  if (room.rows == 0) return {};
  return batch_invariant ? SplitRule::invariant(tiling, workers)
                         : SplitRule::balanced(workload, workers, room.fine_rounds);
}

/// A request's entry in the plan, except for `before`, which takes a scan over the requests.
TW_HOST_DEVICE PlannedRequest plan_request(const Entry& entry, const Demand& demand,
                                           const SplitRule& rule, const Workload& workload,
                                           int workers) {
  const int splits = rule.splits(demand.longest, demand.decodes, demand.rows);
  // An item is long if it is more than a third of a worker's fair part.
  const bool is_long = static_cast<float>(demand.longest) * static_cast<float>(3 * workers) >
                       workload.kv_blocks * static_cast<float>(splits);
  const Queue by_kind = demand.decodes ? kDecodeQueue : kPrefillQueue;
  return {.request = entry.request,
          .partner = entry.partner,
          .is_prefix = entry.is_prefix,
          .queue = is_long ? kLongQueue : by_kind,
          .splits = static_cast<std::int16_t>(splits),
          .items = demand.tiles * splits};
}

TW_HOST_DEVICE Counts counts_of(const PlannedRequest& planned, const Demand& demand) {
  Counts counts;
  counts.set(planned.queue, planned.items);
  counts.split_rows = planned.is_partial() && !planned.is_prefix ? demand.rows : 0;
  counts.partial_rows = planned.is_partial() ? demand.rows * planned.splits : 0;
  return counts;
}

}  // namespace tilewright::cuda::schedule
