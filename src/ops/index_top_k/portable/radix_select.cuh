// Finds the best of a run of scores, with one CTA. Three histograms find the k-th best score, and a
// fourth pass lists what beats it and the first few that equal it. That pass keeps the run's order,
// so positions come out ascending, and a tie goes to the lower one.
//
// The CTA's registers hold a chunk of scores, so a run of up to that length is read once.
#pragma once

#include <cstdint>

#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kSelectThreads = 1024;

/// Scores in a row of a slab: one after another, or in a shortlist at the start of each chunk.
struct Scores {
  Rank* row;
  int count;
  const Divisor* shortlist = nullptr;  ///< Its length.

  [[nodiscard]] TW_DEVICE int place_of(int nth) const {
    return shortlist == nullptr ? nth
                                : nth + (nth / *shortlist * (kChunkKeys - shortlist->value()));
  }
};

class RadixSelect {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kSelectThreads);
  static constexpr int kHeld = kChunkKeys / kSelectThreads;  ///< Scores in a thread.
  static_assert(kHeld == 32);

  /// The k-th best score, and how many that equal it are kept.
  struct Cut {
    Rank rank;
    int ties;
  };

 public:
  struct Storage {
    union {
      unsigned bins[kBins];
      std::uint16_t kept[kChunkKeys];  ///< Places in a chunk.
    };
    unsigned warp_totals[kSelectThreads / 32];
    Cut cut;
  };

  /// Starts to load the first chunk.
  TW_DEVICE RadixSelect(Scores scores, Storage& storage) : scores_(scores), storage_(storage) {
    load(0);
  }

  /// Calls keep(a chunk's first score, how many it keeps) for each chunk, with storage.kept filled.
  /// There must be at least top_k scores.
  template <class Keep>
  TW_DEVICE void run(int top_k, Keep keep) {
    Cut cut{.rank = 0, .ties = top_k};
    Rank known = 0;  // The bits of cut.rank that have been found.
    TW_NO_UNROLL for (int rest = 32; rest > 0; rest -= kDigitBits) {
      const int shift = max(rest - kDigitBits, 0);
      count_digits(cut.rank, known, shift);
      cut = refine(cut, shift);
      known |= Rank{kBins - 1} << shift;
    }
    for_each_chunk([&](int first) { keep(first, list_kept(cut)); });
  }

 private:
  struct Scan {
    unsigned before, total;
  };

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static TW_DEVICE int warp_start() { return thread() / 32 * 32 * kHeld; }

  /// A warp holds one run of the chunk. Places past the end are below every score.
  TW_DEVICE void load(int first) {
    const int own = first + warp_start() + lane_index();
    const auto fill = [&](auto place_of) {
      TW_UNROLL for (int i = 0; i < kHeld; ++i) {
        ranks_[i] =
            32 * i < scores_.count - own ? scores_.row[place_of(own + (32 * i))] : routing::kOut;
      }
    };
    scores_.shortlist == nullptr ? fill([](int nth) { return nth; })
                                 : fill([&](int nth) { return scores_.place_of(nth); });
  }

  template <class Visit>
  TW_DEVICE void for_each_chunk(Visit visit) {
    TW_NO_UNROLL for (int first = 0; first < scores_.count; first += kChunkKeys) {
      if (scores_.count > kChunkKeys) load(first);
      visit(first);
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
    const unsigned warp_total = storage_.warp_totals[lane_index()];
    __syncthreads();
    const unsigned earlier =
        __reduce_add_sync(kAllLanes, lane_index() < thread() / 32 ? warp_total : 0U);
    return {.before = earlier + through - own, .total = __reduce_add_sync(kAllLanes, warp_total)};
  }

  /// A histogram of one digit, over the scores whose known bits match.
  TW_DEVICE void count_digits(Rank prefix, Rank known, int shift) {
    storage_.bins[thread()] = storage_.bins[kSelectThreads + thread()] = 0;
    __syncthreads();
    for_each_chunk([&](int first) {
      if (first + warp_start() >= scores_.count) return;
      TW_UNROLL for (const Rank rank : ranks_) {
        if ((rank & known) == prefix) atomicAdd(&storage_.bins[(rank >> shift) % kBins], 1U);
      }
    });
    __syncthreads();
  }

  /// Adds the digit in whose bin the cut falls. Each thread has two bins, from the top down.
  [[nodiscard]] TW_DEVICE Cut refine(Cut cut, int shift) const {
    const Rank upper_bin = kBins - 1 - (2 * thread());
    const auto upper = static_cast<int>(storage_.bins[upper_bin]);
    const auto lower = static_cast<int>(storage_.bins[upper_bin - 1]);
    const int wanted = cut.ties - static_cast<int>(scan(upper + lower).before);
    if (wanted > 0 && wanted <= upper) {
      storage_.cut = {cut.rank | (upper_bin << shift), wanted};
    } else if (wanted > upper && wanted <= upper + lower) {
      storage_.cut = {cut.rank | ((upper_bin - 1) << shift), wanted - upper};
    }
    __syncthreads();
    return storage_.cut;
  }

  /// Lists the places that the chunk keeps, and returns how many. Its ties are taken from `cut`.
  TW_DEVICE int list_kept(Cut& cut) const {
    unsigned better = 0;  // Ballots transpose the warp's run: a thread gets 32 neighbours' bits.
    unsigned equal = 0;
    TW_UNROLL for (int i = 0; i < kHeld; ++i) {
      const unsigned above = __ballot_sync(kAllLanes, ranks_[i] > cut.rank);
      const unsigned level = __ballot_sync(kAllLanes, ranks_[i] == cut.rank);
      if (lane_index() == i) better = above, equal = level;
    }
    constexpr unsigned kOneTie = 1U << 16;  // Both counts share a scan.
    const Scan sums = scan(__popc(better) + (__popc(equal) * kOneTie));
    const auto ties_among = [&](unsigned sum) {
      return min(static_cast<int>(sum / kOneTie), cut.ties);
    };
    int ties = ties_among(sums.before);
    int place = static_cast<int>(sums.before % kOneTie) + ties;
    for (unsigned left = better | equal; left != 0; left &= left - 1) {
      const int bit = __ffs(static_cast<int>(left)) - 1;
      if ((better >> bit & 1) != 0 || ties++ < cut.ties) {
        storage_.kept[place++] = (kHeld * thread()) + bit;
      }
    }
    __syncthreads();
    ties = ties_among(sums.total);
    cut.ties -= ties;
    return static_cast<int>(sums.total % kOneTie) + ties;
  }

  Scores scores_;
  Storage& storage_;
  Rank ranks_[kHeld];
};

}  // namespace tilewright::cuda::indexer
