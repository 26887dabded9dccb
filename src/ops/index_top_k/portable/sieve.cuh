// Selects while a CTA scores. A score is written only if it may still be among its query's best:
// that is, unless the query's Tally has top_k others in higher bins.
//
//     offer      Each warp appends what passes to a Segment of its own, and counts it.
//     exchange   Every few steps, the counts go to the Tally, and a higher floor comes back.
//     close      What the last floor rules out is dropped from the Segment.
//
// Timing decides which losers get through, but no winner is ever dropped. So the result repeats.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"
#include "ops/route/scores.h"

namespace tilewright::cuda::indexer {

/// For up to `Queries` queries of a Share. The first `Warps` warps of a CTA offer scores.
template <int Queries, int Warps>
class Sieve {
  static_assert(Queries <= Warps && Warps <= kShareSegments && Bins::kCount == 4 * 32);

  /// What a warp knows of a query. The scorers have no registers to spare for it.
  struct alignas(16) State {
    Bins bins;
    int floor;  ///< The lowest bin that passes.
    int next;   ///< In Params::rows.
    int end;    ///< Of the keys that count.
  };

 public:
  struct Storage {
    State states[Warps][Queries];
    uint4 counts[Queries][32];  ///< Since the last exchange.
    uint4 totals[Queries][32];  ///< The Tally's, as that exchange found them.
  };

  /// The CTA must synchronise before the first offer.
  TW_DEVICE Sieve(const Params& params, const Share& share, Storage& storage)
      : params_(params), share_(share), storage_(storage) {
    if (warp() < Queries) own(storage.counts) = own(storage.totals) = {};
    if (const int nth = lane_index(); warp() < Warps && nth < share.queries.size()) {
      state(nth) = {.next = start_of(nth),
                    .end = min(params.problem.keys_of(query(nth)), share.keys.end)};
    }
  }

  /// For a whole warp, whose lanes' keys ascend. `nth` counts the Share's queries.
  TW_DEVICE void offer(int nth, int key, float score) const {
    State known = state(nth);
    if (__any_sync(kAllLanes, known.bins.word == 0)) [[unlikely]] {
      known.bins = agree_on_bins(nth, score);
    }
    const int bin = known.bins.of(score);
    const bool passes = key < known.end && bin >= known.floor;
    // What does not pass goes to the lowest bin, which rules nothing out.
    atomicAdd(reinterpret_cast<unsigned*>(storage_.counts[nth]) + (passes ? bin : 0), 1U);
    append(known.next, {score, key}, passes);
    __syncwarp();
    if (lane_index() == 0) state(nth).next = known.next;
    __syncwarp();
  }

  /// For a whole CTA, after each step: a warp's offers of 32 keys to every query.
  TW_DEVICE void after(int step) const {
    constexpr int kInterval = 4;
    if (step % kInterval == 0) exchange();
  }

  /// For a whole CTA.
  TW_DEVICE void close() const {
    exchange();
    TW_NO_UNROLL for (int nth = 0; warp() < Warps && nth < share_.queries.size(); ++nth) {
      const int first = start_of(nth);
      const int end = sift(state(nth), first);
      if (lane_index() > 0) continue;
      params_.segments_of(query(nth))[(kShareSegments * params_.own_split()) + warp()] = {
          .first = first, .count = end - first};
    }
    ptx::wait_for_copies();
  }

 private:
  static TW_DEVICE int warp() { return static_cast<int>(threadIdx.x / 32); }

  /// The nth warp keeps the nth query's counts, four in each lane.
  static TW_DEVICE uint4& own(uint4 (&counts)[Queries][32]) { return counts[warp()][lane_index()]; }

  [[nodiscard]] TW_DEVICE int query(int nth) const { return share_.queries.begin + nth; }
  [[nodiscard]] TW_DEVICE State& state(int nth) const { return storage_.states[warp()][nth]; }

  /// A Segment has room for all its warp's keys.
  [[nodiscard]] TW_DEVICE int start_of(int nth) const {
    const Slab& slab = params_.slab;
    return params_.row_of(query(nth)) + slab.carried +
           (share_.first_key(warp(), Warps) - slab.keys.begin);
  }

  TW_DEVICE void append(int& next, Candidate candidate, bool passes) const {
    const unsigned passers = __ballot_sync(kAllLanes, passes);
    if (passes) params_.rows[next + __popc(passers & ((1U << lane_index()) - 1))] = candidate;
    next += __popc(passers);
  }

  /// The pivot is the lesser of the half-warps' best scores: a high one, but no lone outlier.
  [[nodiscard]] TW_DEVICE Bins agree_on_bins(int nth, float score) const {
    const auto second_best = [](routing::Key rank) {
      return min(__reduce_max_sync(kAllLanes, lane_index() < 16 ? rank : 0),
                 __reduce_max_sync(kAllLanes, lane_index() < 16 ? 0 : rank));
    };
    const float high = routing::value_of(second_best(routing::key_of(score)));
    const float low = routing::value_of(~second_best(~routing::key_of(score)));
    Bins bins = Bins::around(high, high - low);
    __syncwarp();
    if (lane_index() == 0) {
      const unsigned earlier = atomicCAS(&params_.tally_of(query(nth)).bins.word, 0, bins.word);
      if (earlier != 0) bins.word = earlier;
      state(nth).bins = bins;
    }
    return {__shfl_sync(kAllLanes, bins.word, 0)};
  }

  /// Nothing waits for memory: the totals are those that the last exchange asked for. Counts only
  /// grow, so however stale they are, they give a floor that holds.
  TW_DEVICE void exchange() const {
    __syncthreads();
    if (warp() < share_.queries.size()) {
      ptx::wait_for_copies();
      const int floor = floor_of(own(storage_.totals));
      if (lane_index() < Warps) storage_.states[lane_index()][warp()].floor = floor;

      unsigned* tally = params_.tally_of(query(warp())).counts + (4 * lane_index());
      auto* pairs = reinterpret_cast<unsigned long long*>(&own(storage_.counts));
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        if (pairs[i] != 0) atomicAdd(reinterpret_cast<unsigned long long*>(tally) + i, pairs[i]);
        pairs[i] = 0;
      }
      ptx::copy_async<16>(ptx::shared_address(&own(storage_.totals)), tally, true);
    }
    __syncthreads();
  }

  /// The highest bin from which on there are top_k scores. A lane has the counts of four.
  [[nodiscard]] TW_DEVICE int floor_of(uint4 four) const {
    unsigned from = four.x + four.y + four.z + four.w;
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned higher = __shfl_down_sync(kAllLanes, from, distance);
      if (lane_index() + distance < 32) from += higher;
    }
    int enough = 0;
    for (const unsigned count : {four.x, four.y, four.z, four.w}) {
      enough += static_cast<int>(from) >= params_.problem.top_k ? 1 : 0;
      from -= count;
    }
    return __reduce_add_sync(kAllLanes, enough) - 1;
  }

  /// In place, as nothing moves up. Returns the Segment's new end.
  [[nodiscard]] TW_DEVICE int sift(const State known, int first) const {
    constexpr int kInFlight = 12;
    int next = first;
    TW_NO_UNROLL for (; __any_sync(kAllLanes, first < known.next); first += 32 * kInFlight) {
      const auto place = [&](int i) { return first + (32 * i) + lane_index(); };
      Candidate held[kInFlight];
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        held[i] = params_.rows[min(place(i), known.next - 1)];
      }
      __syncwarp();
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        append(next, held[i], place(i) < known.next && known.bins.of(held[i].score) >= known.floor);
      }
    }
    return next;
  }

  const Params& params_;
  const Share& share_;
  Storage& storage_;
};

}  // namespace tilewright::cuda::indexer
