// Reduces a row of a slab to its best keys, with one CTA. A radix select finds the k-th best score
// in three passes, and a fourth keeps what beats it and the first few that equal it. That pass
// keeps the row's order, so positions come out ascending, and a tie goes to the lower one.
//
// The CTA's registers hold a chunk of 32,768 scores, so a row of up to that length is read once.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/pdl.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kSelectThreads = 1024;

class Selection {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kSelectThreads);
  static constexpr int kHeld = 32;  ///< Scores in a thread.
  static constexpr int kChunk = kHeld * kSelectThreads;

  /// The k-th best score, and how many that equal it are kept.
  struct Cut {
    Rank rank;
    int ties;
  };

 public:
  struct Storage {
    union {
      unsigned bins[kBins];
      std::uint16_t kept[kChunk];  ///< Places in a chunk.
    };
    unsigned warp_totals[kSelectThreads / 32];
    Cut cut;
  };

  /// Starts to load the row's first chunk.
  TW_DEVICE Selection(const Params& params, Storage& storage, int query, int visible)
      : params_(params),
        storage_(storage),
        query_(query),
        row_(params.row_of(query)),
        count_(visible > params.problem.top_k
                   ? params.slab.carried + params.slab.keys_below(visible).size()
                   : 0),
        carries_on_(visible > params.slab.keys.end) {
    load(0);
  }

  /// The row must have at least top_k scores.
  TW_DEVICE void run() {
    Cut cut{.rank = 0, .ties = params_.problem.top_k};
    Rank known = 0;  // The bits of cut.rank that have been found.
    TW_NO_UNROLL for (int rest = 32; rest > 0; rest -= kDigitBits) {
      const int shift = max(rest - kDigitBits, 0);
      count_digits(cut.rank, known, shift);
      cut = refine(cut, shift);
      known |= Rank{kBins - 1} << shift;
    }
    int kept = 0;
    for_each_chunk([&](int first) {
      const int count = list_kept(cut);
      move_down(first, kept, count);
      kept += count;
    });
  }

 private:
  struct Scan {
    unsigned before, total;
  };

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static TW_DEVICE int warp_start() { return thread() / 32 * 32 * kHeld; }

  /// A warp holds one run of the chunk. Places past the row's end are below every score.
  TW_DEVICE void load(int first) {
    const int own = first + warp_start() + lane_index();
    TW_UNROLL for (int i = 0; i < kHeld; ++i) {
      ranks_[i] = 32 * i < count_ - own ? row_[own + (32 * i)] : routing::kOut;
    }
  }

  template <class Visit>
  TW_DEVICE void for_each_chunk(Visit visit) {
    TW_NO_UNROLL for (int first = 0; first < count_; first += kChunk) {
      if (count_ > kChunk) load(first);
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
      if (first + warp_start() >= count_) return;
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

  /// In place: nothing moves up, and each pass reads all its entries before it writes one.
  TW_DEVICE void move_down(int chunk, int first_place, int count) const {
    const IndexProblem& problem = params_.problem;
    TW_NO_UNROLL for (int pass = 0; pass < count; pass += kSelectThreads) {
      const int nth = pass + thread();
      const int from = chunk + storage_.kept[min(nth, count - 1)];
      const int fresh = from - params_.slab.carried;
      const int position =
          fresh < 0 ? problem.position(query_, from) : params_.slab.keys.begin + fresh;
      const Rank rank = carries_on_ ? row_[from] : 0;
      __syncthreads();
      if (nth >= count) continue;
      problem.position(query_, first_place + nth) = position;
      if (carries_on_) row_[first_place + nth] = rank;
    }
  }

  const Params& params_;
  Storage& storage_;
  int query_;
  Rank* row_;
  int count_;
  bool carries_on_;
  Rank ranks_[kHeld];
};

/// For a whole CTA.
TW_DEVICE bool sees_a_bad_page(const IndexProblem& problem, const Query& query) {
  const int columns = ceil_div(query.keys, problem.cache.page_size.value());
  bool found = false;
  for (auto column = static_cast<int>(threadIdx.x); column < columns; column += kSelectThreads) {
    found |= problem.page(query.request, column) < 0;
  }
  return __syncthreads_or(found) != 0;
}

static __global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte select_memory[];
  pdl_prologue();
  const IndexProblem& problem = params.problem;
  const Slab& slab = params.slab;
  const int index = slab.queries.begin + static_cast<int>(blockIdx.x);
  Selection selection(params, *reinterpret_cast<Selection::Storage*>(select_memory), index,
                      problem.keys_of(index));
  const Query query = locate(problem, index);
  if (slab.carried > 0 && query.keys <= slab.keys.begin) return;  // An earlier slab was its last.

  const bool is_poisoned =
      query.is_poisoned || (query.keys <= slab.keys.end && sees_a_bad_page(problem, query));
  if (!is_poisoned && query.keys > problem.top_k) return selection.run();
  for (auto rank = static_cast<int>(threadIdx.x); rank < problem.top_k; rank += kSelectThreads) {
    const int kept = rank < query.keys ? rank : -1;
    problem.position(index, rank) = is_poisoned ? static_cast<int>(nan_bits(4)) : kept;
  }
}

}  // namespace tilewright::cuda::indexer
