// Reduces a row of a slab to its best keys, with one CTA. A radix select finds the k-th best score
// in three passes, and a fourth keeps what beats it and the first few that equal it. That pass
// keeps the row's order, so positions come out ascending, and a tie goes to the lower one.
#pragma once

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

  /// The k-th best score, and how many that equal it are kept.
  struct Cut {
    Rank rank;
    int ties;
  };

 public:
  struct Storage {
    int bins[kBins];
    int warp_totals[kSelectThreads / 32];
    Cut cut;
  };

  /// The row has at least top_k scores.
  TW_DEVICE Selection(const Params& params, Storage& storage, int query, int visible)
      : params_(params),
        storage_(storage),
        query_(query),
        row_(params.row_of(query)),
        count_(params.slab.carried + params.slab.keys_below(visible).size()),
        carries_on_(visible > params.slab.keys.end) {}

  TW_DEVICE void run() const {
    Cut cut{.rank = 0, .ties = params_.problem.top_k};
    Rank known = 0;  // The bits of cut.rank that have been found.
    TW_NO_UNROLL for (int rest = 32; rest > 0; rest -= kDigitBits) {
      const int shift = max(rest - kDigitBits, 0);
      count_digits(cut.rank, known, shift);
      cut = refine(cut, shift);
      known |= Rank{kBins - 1} << shift;
    }
    compact(cut);
  }

 private:
  static constexpr int kPass = 4 * kSelectThreads;

  struct Scan {
    int before, total;
  };

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  /// Sums over the threads before this one, and over all.
  [[nodiscard]] TW_DEVICE Scan scan(int own) const {
    int through = own;
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    if (lane_index() == 31) storage_.warp_totals[thread() / 32] = through;
    __syncthreads();
    const int warp_total = storage_.warp_totals[lane_index()];
    __syncthreads();
    const auto sum = [](int each) { return static_cast<int>(__reduce_add_sync(kAllLanes, each)); };
    const int earlier = sum(lane_index() < thread() / 32 ? warp_total : 0);
    return {.before = earlier + through - own, .total = sum(warp_total)};
  }

  /// A histogram of one digit, over the scores whose known bits match.
  TW_DEVICE void count_digits(Rank prefix, Rank known, int shift) const {
    storage_.bins[thread()] = storage_.bins[kSelectThreads + thread()] = 0;
    __syncthreads();
    const auto count = [&](Rank rank) {
      if ((rank & known) == prefix) atomicAdd(&storage_.bins[(rank >> shift) % kBins], 1);
    };
#pragma unroll 4
    for (int i = thread(); i < count_ / 4; i += kSelectThreads) {
      const uint4 ranks = reinterpret_cast<const uint4*>(row_)[i];
      count(ranks.x), count(ranks.y), count(ranks.z), count(ranks.w);
    }
    if (thread() < count_ % 4) count(row_[count_ - 1 - thread()]);
    __syncthreads();
  }

  /// Adds the digit in whose bin the cut falls. Each thread has two bins, from the top down.
  [[nodiscard]] TW_DEVICE Cut refine(Cut cut, int shift) const {
    const Rank upper_bin = kBins - 1 - (2 * thread());
    const int upper = storage_.bins[upper_bin];
    const int lower = storage_.bins[upper_bin - 1];
    const int wanted = cut.ties - scan(upper + lower).before;
    if (wanted > 0 && wanted <= upper) {
      storage_.cut = {cut.rank | (upper_bin << shift), wanted};
    } else if (wanted > upper && wanted <= upper + lower) {
      storage_.cut = {cut.rank | ((upper_bin - 1) << shift), wanted - upper};
    }
    __syncthreads();
    return storage_.cut;
  }

  /// Past the row's end they are below every score.
  [[nodiscard]] TW_DEVICE uint4 four_ranks(int first) const {
    if (first + 4 <= count_) return *reinterpret_cast<const uint4*>(row_ + first);
    const auto at = [&](int i) { return first + i < count_ ? row_[first + i] : routing::kOut; };
    return {at(0), at(1), at(2), routing::kOut};
  }

  /// In place: nothing moves up, and a pass has read its entries before the scan's barrier.
  TW_DEVICE void compact(Cut cut) const {
    constexpr int kOneTie = 1 << 16;  // Both counts share a scan.
    const IndexProblem& problem = params_.problem;
    const Slab& slab = params_.slab;
    int better = 0;
    int ties = 0;
    uint4 next = four_ranks(4 * thread());
    TW_NO_UNROLL for (int pass = 0; pass < count_; pass += kPass) {
      const int first = pass + (4 * thread());
      const Rank ranks[4] = {next.x, next.y, next.z, next.w};
      next = four_ranks(first + kPass);
      int positions[4];
      int counts = 0;
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        const int fresh = first + i - slab.carried;
        positions[i] = fresh < 0 ? problem.position(query_, first + i) : slab.keys.begin + fresh;
        counts += ranks[i] > cut.rank ? 1 : ranks[i] == cut.rank ? kOneTie : 0;
      }

      const Scan sums = scan(counts);
      int better_before = better + (sums.before % kOneTie);
      int ties_before = ties + (sums.before / kOneTie);
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        if (ranks[i] > cut.rank || (ranks[i] == cut.rank && ties_before < cut.ties)) {
          const int place = better_before + min(ties_before, cut.ties);
          problem.position(query_, place) = positions[i];
          if (carries_on_) row_[place] = ranks[i];
        }
        better_before += ranks[i] > cut.rank ? 1 : 0;
        ties_before += ranks[i] == cut.rank ? 1 : 0;
      }
      better += sums.total % kOneTie;
      ties += sums.total / kOneTie;
    }
  }

  const Params& params_;
  Storage& storage_;
  int query_;
  Rank* row_;
  int count_;
  bool carries_on_;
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
  __shared__ Selection::Storage storage;
  pdl_prologue();
  const IndexProblem& problem = params.problem;
  const Slab& slab = params.slab;
  const int index = slab.queries.begin + static_cast<int>(blockIdx.x);
  const Query query = locate(problem, index);
  if (slab.carried > 0 && query.keys <= slab.keys.begin) return;  // An earlier slab was its last.

  const bool is_poisoned =
      query.is_poisoned || (query.keys <= slab.keys.end && sees_a_bad_page(problem, query));
  if (!is_poisoned && query.keys > problem.top_k) {
    Selection(params, storage, index, query.keys).run();
    return;
  }
  for (auto rank = static_cast<int>(threadIdx.x); rank < problem.top_k; rank += kSelectThreads) {
    const int kept = rank < query.keys ? rank : -1;
    problem.position(index, rank) = is_poisoned ? static_cast<int>(nan_bits(4)) : kept;
  }
}

}  // namespace tilewright::cuda::indexer
