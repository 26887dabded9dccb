// The plan of a launch whose lengths are on the device. It lies in the workspace.
//
// Each request becomes a number of work items: its tiles, or under split-KV the splits of its
// tiles. They go to one of three queues. Workers first take the long items, which must not start
// late, and then an even blend of the other two, so that memory-bound decode runs beside prefill.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tile/tile_counter.h"
#include "ops/attention/schedule/tiling.h"

namespace tilewright::cuda::schedule {

/// The planner gives each request a thread, and takes larger batches in rounds.
inline constexpr int kPlannerThreads = 256;

enum Queue : std::uint8_t { kLongQueue, kPrefillQueue, kDecodeQueue, kQueues };

/// Sums over requests.
struct Counts {
  int items[kQueues] = {};
  int split_rows = 0;    ///< (query, head) pairs whose keys are split.
  int partial_rows = 0;  ///< The same, counted once for each KV split.

  /// Sums saturate here, as requests whose lengths are not yet checked may overlap without bound.
  static constexpr int kFull = 1 << 29;

  friend TW_HOST_DEVICE Counts operator+(Counts a, const Counts& b) {
    const auto add = [](int& sum, int term) { sum = min(sum + term, kFull); };
    TW_UNROLL for (int queue = 0; queue < kQueues; ++queue) add(a.items[queue], b.items[queue]);
    add(a.split_rows, b.split_rows);
    add(a.partial_rows, b.partial_rows);
    return a;
  }

  // in() and set() loop, as a run-time index would move the array from registers to local memory.
  [[nodiscard]] TW_HOST_DEVICE int in(Queue queue) const {
    int count = 0;
    TW_UNROLL for (int i = 0; i < kQueues; ++i) count += items[i] * (i == queue ? 1 : 0);
    return count;
  }
  TW_HOST_DEVICE void set(Queue queue, int count) {
    TW_UNROLL for (int i = 0; i < kQueues; ++i) items[i] = i == queue ? count : items[i];
  }
  [[nodiscard]] TW_HOST_DEVICE int total() const { return items[0] + items[1] + items[2]; }
};

struct QueuePlace {
  Queue queue;
  int index;
};

/// What the planner plans: the requests, and then any prefixes that they share (prefixes.h).
struct Entry {
  Request request;
  /// For a request, the entry of its prefix, or -1. For a prefix, a request whose pages hold it.
  int partner = -1;
  bool is_prefix = false;
};

struct alignas(16) PlannedRequest {
  Counts before;  ///< Summed over all earlier entries.
  Request request;
  int partner = -1;  ///< As in Entry, like the next.
  bool is_prefix = false;
  Queue queue = kLongQueue;
  std::int16_t splits = 1;  ///< KV splits for each tile.
  int items = 0;

  /// Whether its tiles leave partial results, for the combine kernel.
  [[nodiscard]] TW_HOST_DEVICE bool is_partial() const { return splits > 1 || partner >= 0; }

  [[nodiscard]] TW_HOST_DEVICE bool holds(QueuePlace place) const {
    const int index = place.index - before.in(place.queue);
    // `&` does not branch, so all the loads are in flight together.
    return (place.queue == queue) & (index >= 0) & (index < items);
  }
};

/// What is wrong with the lengths, if anything. A request with wrong lengths gets no items.
struct Faults {
  bool exist = false;
  Damage damage;
};

struct alignas(16) Plan {
  Counts counts;
  int entries = 0;
  Faults faults;
  TileCounterWords tile_counter;  ///< Opened after CTA 0 has written the rest of the plan.

  /// The entries follow in memory.
  TW_HOST_DEVICE PlannedRequest* requests() { return reinterpret_cast<PlannedRequest*>(this + 1); }

  static constexpr std::size_t bytes(int entries) {
    return sizeof(Plan) + (static_cast<std::size_t>(entries) * sizeof(PlannedRequest));
  }
};

/// Where the launch's index-th item is: the long queue comes first, then the others in proportion.
TW_HOST_DEVICE QueuePlace queue_place(const Counts& counts, int index) {
  if (index < counts.items[kLongQueue]) return {.queue = kLongQueue, .index = index};
  index -= counts.items[kLongQueue];
  const int decodes = counts.items[kDecodeQueue];
  const int blended = decodes + counts.items[kPrefillQueue];
  if (decodes == 0 || decodes == blended) {
    return {.queue = decodes == 0 ? kPrefillQueue : kDecodeQueue, .index = index};
  }
  const std::uint64_t scaled = std::uint64_t{static_cast<unsigned>(index)} * decodes;
  const auto earlier_decodes = static_cast<int>(scaled / static_cast<unsigned>(blended));
  const auto remainder = static_cast<int>(scaled % static_cast<unsigned>(blended));
  if (remainder >= blended - decodes) return {.queue = kDecodeQueue, .index = earlier_decodes};
  return {.queue = kPrefillQueue, .index = index - earlier_decodes};
}

/// A worker's item in a round, if items are so short that they are dealt. Each round starts one
/// worker further on, so that no worker always meets the same queue of a blend.
TW_HOST_DEVICE int dealt_in_rotation(int round, int worker, int workers) {
  return (round * workers) + ((worker + round) % workers);
}

/// The entry that holds an item, by bisection. The first guess is right if all entries are alike.
TW_HOST_DEVICE int find_holder(const PlannedRequest* entries, int count, const Counts& counts,
                               QueuePlace place) {
  const float share = quick_quotient(static_cast<float>(place.index) + 0.5F,
                                     static_cast<float>(counts.in(place.queue)));
  Range left{.begin = 0, .end = count};
  for (int at = min(static_cast<int>(share * static_cast<float>(count)), count - 1);;
       at = (left.begin + left.end) / 2) {
    if (entries[at].holds(place)) return at;
    if (entries[at].before.in(place.queue) > place.index) {
      left.end = at;
    } else {
      left.begin = at + 1;
    }
  }
}

/// Where the partial results of one of a group's rows lie: `count` of them, `step` rows apart.
struct PartialRows {
  int first = 0, step = 0, count = 0;

  static TW_HOST_DEVICE PartialRows of(const Tiling& tiling, const PlannedRequest& planned,
                                       int group, int row) {
    const int rows = tiling.rows_of(planned.request);
    return {.first = planned.before.partial_rows + (group * rows) + row,
            .step = tiling.groups.value() * rows,
            .count = planned.splits};
  }
  /// Those that a request's row has in its prefix.
  static TW_HOST_DEVICE PartialRows of(const Tiling& tiling, const PlannedRequest& prefix,
                                       const Request& request, int group, int row) {
    const int earlier = (request.q_start - prefix.request.q_start) * tiling.pack.value();
    return of(tiling, prefix, group, earlier + row);
  }

  [[nodiscard]] TW_HOST_DEVICE int at(int split) const { return first + (split * step); }
};

/// The tile for the item at `place`, which `planned` must hold.
TW_HOST_DEVICE Tile planned_tile(const Tiling& tiling, const Counts& counts,
                                 const PlannedRequest& planned, int entry, QueuePlace place,
                                 int workers) {
  const int first = planned.before.in(place.queue);
  const int index = place.index - first;
  const int groups = tiling.groups.value();
  const int tiles = tiling.tiles_of(planned.request);
  const auto whole_tile = [&](TileOrder::Place at) {
    return tiling.tile(planned.request, planned.is_prefix ? planned.partner : entry, at.group,
                       at.tile);
  };
  if (tiles > 1 && !planned.is_partial()) {
    const int items_left = counts.in(place.queue) - first - planned.items;
    const int sorted = ceil_div(max((kSortedRounds * workers) - items_left, 0), tiles);
    return whole_tile(TileOrder{tiles, groups, min(sorted, groups)}.at(index));
  }

  // Groups vary fastest, as the heads of a key lie side by side in memory.
  const int group = index % tiling.groups;
  const int part = index / tiling.groups;
  const int rank = tiles == 1 ? 0 : part / planned.splits;
  const int split = part - (rank * planned.splits);
  Tile tile = whole_tile({.group = group, .tile = tiles - 1 - rank});
  if (planned.is_prefix) tiling.set_keys(tile, {.end = planned.request.position(0)});
  if (planned.is_partial()) {
    tiling.restrict_to_split(tile, split, planned.splits);
    tile.partial_row = PartialRows::of(tiling, planned, group, 0).at(split);
  }
  return tile;
}

}  // namespace tilewright::cuda::schedule
