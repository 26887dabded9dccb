// Finds the best of a row's candidates, with one CTA. Three histograms find the k-th best score,
// and a fourth pass lists what beats it and the first few that equal it. That pass keeps the row's
// order, so positions come out ascending, and a tie goes to the lower one.
//
// The CTA's registers hold a chunk of candidates, which is usually all that the sieves have left.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"
#include "ops/route/scores.h"

namespace tilewright::cuda::indexer {

inline constexpr int kSelectThreads = 512;

class RadixSelect {
  using Rank = routing::Key;  ///< A score, as an integer in the same order.

  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kOwn = 4;  ///< Bins of a thread, and segments.
  static_assert(kBins == kOwn * kSelectThreads && kShareSegments * kMostSplits < kBins);
  static constexpr int kMostHeld = 10;  ///< Candidates in a thread.

  /// The k-th best score, and how many that equal it are kept.
  struct Cut {
    Rank rank;
    int ties;
  };

 public:
  struct Storage {
    alignas(16) unsigned bins[kBins];
    /// By segment, of which the first is what was carried: the candidates before it, and what to
    /// add to a candidate's number for its place.
    int earlier[kBins], shifts[kBins];
    unsigned warp_totals[kSelectThreads / 32];
    Cut cut;
  };

  /// The query has scores.
  TW_DEVICE RadixSelect(const Params& params, int query, Storage& storage)
      : rows_(params.rows),
        storage_(storage),
        segments_(1 + (kShareSegments * params.splits.value())) {
    Segment own[kOwn] = {};
    unsigned count = 0;
    TW_UNROLL for (int i = 0; i < kOwn; ++i) {
      const int segment = (kOwn * thread()) + i;
      if (segment == 0) own[i] = {.first = params.row_of(query), .count = params.slab.carried};
      if (segment > 0 && segment < segments_) own[i] = params.segments_of(query)[segment - 1];
      count += own[i].count;
    }
    auto [before, total] = scan(count);
    TW_UNROLL for (int i = 0; i < kOwn; ++i) {
      storage.earlier[(kOwn * thread()) + i] = static_cast<int>(before);
      storage.shifts[(kOwn * thread()) + i] = own[i].first - static_cast<int>(before);
      before += own[i].count;
    }
    __syncthreads();
    count_ = static_cast<int>(total);
    each_ = min(ceil_div(count_, kSelectThreads), kMostHeld);
    load(0);
  }

  /// Calls keep(nth, candidate) on the best top_k, or on all if there are fewer. It may overwrite
  /// the row's nth place.
  template <class Keep>
  TW_DEVICE void run(int top_k, Keep keep) {
    Cut cut{.rank = 0, .ties = min(top_k, count_)};
    Rank known = 0;  // The bits of cut.rank that have been found.
    TW_NO_UNROLL for (int rest = 32; rest > 0; rest -= kDigitBits) {
      const int shift = max(rest - kDigitBits, 0);
      count_digits(cut.rank, known, shift);
      cut = refine(cut, shift);
      known |= Rank{kBins - 1} << shift;
    }
    int kept = 0;
    for_each_chunk([&] { list(cut, kept, keep); });
  }

 private:
  struct Scan {
    unsigned before, total;
  };

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  /// A thread holds a run of the chunk, and bisects for each candidate's segment. No load is behind
  /// a branch, so they overlap. What the thread does not have is below every score.
  TW_DEVICE void load(int chunk_start) {
    const int first = chunk_start + (thread() * each_);
    const int last = min(first + each_, count_) - 1;
    int segments[kMostHeld] = {};
    TW_NO_UNROLL for (int step = (1 << (31 - __clz(segments_))); step > 0; step /= 2) {
      for_each_held([&](int i) {
        if (storage_.earlier[segments[i] + step] <= min(first + i, last)) segments[i] += step;
      });
    }
    for_each_held([&](int i) {
      const Candidate candidate = rows_[storage_.shifts[segments[i]] + min(first + i, last)];
      ranks_[i] = routing::key_of(candidate.score);
      positions_[i] = candidate.position;
    });
    for_each_held([&](int i) { ranks_[i] = first + i <= last ? ranks_[i] : routing::kOut; });
  }

  template <class Visit>
  static TW_DEVICE void for_each_held(Visit visit) {
    TW_UNROLL for (int i = 0; i < kMostHeld; ++i) visit(i);
  }

  template <class Visit>
  TW_DEVICE void for_each_chunk(Visit visit) {
    constexpr int kChunk = kMostHeld * kSelectThreads;
    TW_NO_UNROLL for (int first = 0; first < count_; first += kChunk) {
      if (count_ > kChunk) load(first);
      visit();
    }
  }

  /// Sums over the threads before this one, and over all.
  [[nodiscard]] TW_DEVICE Scan scan(unsigned own) const {
    unsigned through = own;
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    if (lane_index() == 31) storage_.warp_totals[thread() / 32] = through;
    __syncthreads();
    const unsigned warp_total =
        lane_index() < kSelectThreads / 32 ? storage_.warp_totals[lane_index()] : 0U;
    __syncthreads();
    const unsigned earlier =
        __reduce_add_sync(kAllLanes, lane_index() < thread() / 32 ? warp_total : 0U);
    return {.before = earlier + through - own, .total = __reduce_add_sync(kAllLanes, warp_total)};
  }

  /// A histogram of one digit, over the scores whose known bits match.
  TW_DEVICE void count_digits(Rank prefix, Rank known, int shift) {
    reinterpret_cast<uint4*>(storage_.bins)[thread()] = {};
    __syncthreads();
    for_each_chunk([&] {
      for_each_held([&](int i) {
        const Rank rank = ranks_[i];
        if ((rank & known) == prefix && rank != routing::kOut)
          atomicAdd(&storage_.bins[(rank >> shift) % kBins], 1U);
      });
    });
    __syncthreads();
  }

  /// Adds the digit in whose bin the cut falls. Threads have their bins from the top down.
  [[nodiscard]] TW_DEVICE Cut refine(Cut cut, int shift) const {
    const int run = kSelectThreads - 1 - thread();
    const uint4 own = reinterpret_cast<const uint4*>(storage_.bins)[run];
    int wanted = cut.ties - static_cast<int>(scan(own.x + own.y + own.z + own.w).before);
    Rank bin = kOwn * (run + 1);
    for (const unsigned count : {own.w, own.z, own.y, own.x}) {
      --bin;
      const auto rest = static_cast<unsigned>(wanted);
      if (wanted > 0 && rest <= count) storage_.cut = {cut.rank | (bin << shift), wanted};
      wanted -= static_cast<int>(count);
    }
    __syncthreads();
    return storage_.cut;
  }

  /// Hands on what the chunk keeps. Its ties are taken from `cut`.
  template <class Keep>
  TW_DEVICE void list(Cut& cut, int& kept, Keep keep) const {
    constexpr unsigned kOneTie = 1U << 16;  // Both counts share a scan.
    unsigned own = 0;
    for_each_held([&](int i) {
      own += ranks_[i] > cut.rank ? 1 : ranks_[i] == cut.rank ? kOneTie : 0;
    });
    const Scan sums = scan(own);
    const auto ties_among = [&](unsigned sum) {
      return min(static_cast<int>(sum / kOneTie), cut.ties);
    };
    int ties = ties_among(sums.before);
    int nth = kept + static_cast<int>(sums.before % kOneTie) + ties;
    for_each_held([&](int i) {
      const Rank rank = ranks_[i];
      if (rank > cut.rank || (rank == cut.rank && ties++ < cut.ties))
        keep(nth++, Candidate{routing::value_of(rank), positions_[i]});
    });
    ties = ties_among(sums.total);
    cut.ties -= ties;
    kept += static_cast<int>(sums.total % kOneTie) + ties;
  }

  const Candidate* rows_;
  Storage& storage_;
  int segments_, count_;
  int each_;  ///< Of a chunk's candidates, in a thread.
  Rank ranks_[kMostHeld];
  int positions_[kMostHeld];
};

}  // namespace tilewright::cuda::indexer
