// Finds the prefixes that requests share (prefixes.h), from the block table. It runs in the
// planner's threads, one to a request, and so within each run of kPlannerThreads requests.
//
// A request's mark is the page that holds the last key of the shortest prefix worth having. Equal
// marks are only a hint: the requests that have one are then compared page by page with their
// leader, which is the longest of them.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/schedule/job.h"

namespace tilewright::cuda::schedule {

inline constexpr int kPlannerBarrier = 15;

TW_DEVICE void sync_planner() { ptx::named_sync(kPlannerBarrier, kPlannerThreads); }

class PrefixSearch {
 public:
  /// Shared memory, with a place for each request of a run.
  struct Scratch {
    int2 candidates[kPlannerThreads];  ///< The mark and the history.
    int leaders[kPlannerThreads];
    int common_keys[kPlannerThreads];
    int most_common_keys[kPlannerThreads];  ///< By leader, like the next.
    Prefix prefixes[kPlannerThreads];
    unsigned paying[kPlannerThreads / 32];  ///< A bit for each leader.
  };

  explicit TW_DEVICE PrefixSearch(const Job& job) : job_(job) {}

  /// Starts to load a request's mark, and does not wait for it. Half an int64 will do for a hint.
  [[nodiscard]] TW_DEVICE int mark_of(int index) const {
    const Indices& table = job_.problem.block_table;
    const std::int64_t offset = (index * table.row) + (job_.prefix_rule.mark_column * table.column);
    const bool exists = job_.prefix_rule.is_on() && index < job_.problem.batch;
    return exists ? static_cast<const std::int32_t*>(table.data)[table.wide ? 2 * offset : offset]
                  : 0;
  }

  /// For a whole warp: whether its marks call for a search. This is all that a batch pays if it
  /// shares nothing.
  [[nodiscard]] TW_DEVICE bool looks_promising(int own_mark, const Request& request) const {
    if (!job_.prefix_rule.is_on()) return false;
    const auto [mark, history] = candidate(own_mark, request);
    const int others = __popc(__match_any_sync(kAllLanes, mark)) - 1;
    return static_cast<float>(others) * static_cast<float>(history) >=
           job_.prefix_rule.least_spared_keys;
  }

  /// Writes every entry to the plan, unplanned, and returns their number. The lengths must be
  /// right.
  TW_DEVICE int run(Scratch& scratch) const {
    int entries = job_.problem.batch;
    TW_NO_UNROLL for (int first = 0; first < job_.problem.batch; first += kPlannerThreads) {
      entries += search_run(scratch, first, entries);
      sync_planner();
    }
    return entries;
  }

 private:
  static TW_DEVICE int own() { return static_cast<int>(threadIdx.x); }

  [[nodiscard]] TW_DEVICE int2 candidate(int mark, const Request& request) const {
    const int history = mark < 0 ? 0 : job_.prefix_rule.history_of(job_.tiling, request);
    return {history > 0 ? mark : -1, history};
  }

  /// Returns the number of its prefixes, whose entries start at `first_entry`.
  TW_DEVICE int search_run(Scratch& scratch, int first, int first_entry) const {
    const int count = min(job_.problem.batch - first, kPlannerThreads);
    const Request request = own() < count ? job_.problem.request(first + own()) : Request{};
    scratch.candidates[own()] = candidate(mark_of(first + own()), request);
    scratch.most_common_keys[own()] = 0;
    scratch.prefixes[own()] = {};
    sync_planner();
    const int leader = scratch.leaders[own()] = find_leader(scratch, count);
    sync_planner();
    TW_NO_UNROLL for (int i = own() / 32; i < count; i += kPlannerThreads / 32) {
      if (scratch.leaders[i] == i) continue;
      const int keys = common_keys(first + i, first + scratch.leaders[i], scratch.candidates[i].y);
      scratch.common_keys[i] = keys;
      if (lane_index() == 0) atomicMax(&scratch.most_common_keys[scratch.leaders[i]], keys);
    }
    sync_planner();

    // One request that soon goes its own way must not cut the others' prefix short.
    const int most = scratch.most_common_keys[leader];
    const int keys = leader == own() ? most : scratch.common_keys[own()];
    const bool joins = keys > 0 && keys >= most / 2;
    Prefix& prefix = scratch.prefixes[leader];
    if (joins) {
      atomicMin(&prefix.keys, keys);
      atomicAdd(&prefix.members, 1);
      atomicMin(&prefix.queries.begin, request.q_start);
      atomicMax(&prefix.queries.end, request.q_start + request.q_len);
    }
    sync_planner();
    const bool pays = prefix.pays(job_.tiling);
    scratch.paying[own() / 32] = __ballot_sync(kAllLanes, pays && leader == own());
    sync_planner();

    const int entry = first_entry + paying_before(scratch, leader);
    if (pays && leader == own()) store(entry, prefix.entry(first + leader));
    if (own() < count) {
      store(first + own(), pays && joins ? prefix.rest_of(request, entry) : Entry{request});
    }
    return paying_before(scratch, kPlannerThreads);
  }

  static TW_DEVICE int find_leader(const Scratch& scratch, int count) {
    const int mark = scratch.candidates[own()].x;
    int leader = own();
    int longest = 0;
    _Pragma("unroll 4") for (int i = 0; i < count; ++i) {
      const auto [other_mark, history] = scratch.candidates[i];
      if (other_mark == mark && history > longest) {
        leader = i;
        longest = history;
      }
    }
    return leader;
  }

  /// For a whole warp: how many of two requests' first `most` keys lie in the same pages, in whole
  /// KV blocks.
  [[nodiscard]] TW_DEVICE int common_keys(int request, int leader, int most) const {
    const Indices& table = job_.problem.block_table;
    const int columns = ceil_div(most, job_.problem.page_size);
    const auto equal_columns = [&](const auto* entries) {
      constexpr int kInFlight = 32 / sizeof(*entries);
      const auto* ours = entries + (request * table.row);
      const auto* theirs = entries + (leader * table.row);
      int equal = columns;
      TW_NO_UNROLL for (int first = 0; first < equal; first += 32 * kInFlight) {
        TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
          const int column = min(first + (32 * i) + lane_index(), columns - 1);
          const bool same = ours[column * table.column] == theirs[column * table.column];
          equal = min(equal, same ? columns : column);
        }
        equal = __reduce_min_sync(kAllLanes, equal);
      }
      return equal;
    };
    const int pages = table.wide ? equal_columns(static_cast<const std::int64_t*>(table.data))
                                 : equal_columns(static_cast<const std::int32_t*>(table.data));
    const int keys = pages == columns ? most : pages * job_.problem.page_size;
    return keys - (keys % job_.tiling.keys);
  }

  static TW_DEVICE int paying_before(const Scratch& scratch, int leader) {
    int count = 0;
    TW_UNROLL for (int word = 0; word < kPlannerThreads / 32; ++word) {
      const int bits = clamp(leader - (32 * word), 0, 32);
      count += __popc(scratch.paying[word] & static_cast<unsigned>((1ULL << bits) - 1));
    }
    return count;
  }

  TW_DEVICE void store(int index, const Entry& entry) const {
    job_.plan->requests()[index] = {
        .request = entry.request, .partner = entry.partner, .is_prefix = entry.is_prefix};
  }

  const Job& job_;
};

}  // namespace tilewright::cuda::schedule
