// Cuts the queries and keys into slabs, whose candidates fit the workspace even if no score is
// dropped. A row that is longer than a slab carries its best keys into the next, ahead of the new
// ones.
//
// The workspace has a header for each query of a slab, and then a row of candidates for each:
//
//     header   | Tally | a Segment for each warp that scores |
//     row      | carried | warp 0's ...     | warp 1's ...     |
#pragma once

#include <cstddef>

#include "core/host_device.h"
#include "core/indices.h"
#include "ops/index_top_k/portable/tally.h"
#include "ops/index_top_k/problem.h"

namespace tilewright::cuda::indexer {

inline constexpr int kSlabKeys = 1 << 20;
inline constexpr int kShareSegments = 4;  ///< The most warps that a CTA deals its keys out to.
inline constexpr int kMostSplits = 255;

/// A key that may be among the best.
struct alignas(8) Candidate {
  float score;
  int position;
};

/// One warp's candidates in a row, in the order of their positions.
struct alignas(8) Segment {
  int first, count;
};

TW_HOST_DEVICE int header_bytes(int splits) {
  return static_cast<int>(sizeof(Tally) + (sizeof(Segment) * kShareSegments * splits));
}

struct Slab {
  Range queries, keys;
  int carried = 0;  ///< Candidates, from a row's earlier slabs.
  int pitch = 0;    ///< Between rows of candidates.

  /// One CTA's part of the keys that a query sees. Shares follow `visible`, however wide the table
  /// is.
  [[nodiscard]] TW_HOST_DEVICE Range share(int visible, int split, int splits) const {
    const Range seen{.begin = keys.begin, .end = min(keys.end, visible)};
    const int each = max(round_up(ceil_div(seen.size(), splits), kShareMultiple), kLeastShare);
    const int begin = seen.begin + (split * each);
    return {.begin = begin, .end = min(begin + each, seen.end)};
  }

  static constexpr int kShareMultiple = 32 * kShareSegments;
  static constexpr int kLeastShare = 512;  ///< Repays the load of Q.
};

inline int most_splits(int keys) { return min(ceil_div(keys, Slab::kLeastShare), kMostSplits); }

class SlabPlan {
 public:
  SlabPlan(const IndexProblem& problem, int processors)
      : problem_(problem), keys_(min(problem.most_keys, kSlabKeys)) {
    if (!needs_scores()) {
      keys_ = problem.most_keys;
      return;
    }
    pitch_ = keys_ + (keys_ < problem.most_keys ? problem.top_k : 0);
    query_bytes_ = header_bytes(most_splits(keys_)) + (sizeof(Candidate) * pitch_);
    const auto fitting = static_cast<int>(kMaxIndexWorkspace / query_bytes_);
    if (problem.queries <= fitting) return;
    // A multiple of the SMs makes whole waves of CTAs.
    queries_ = fitting >= 2 * processors
                   ? fitting - (fitting % (2 * processors))
                   : ceil_div(problem.queries, ceil_div(problem.queries, fitting));
  }

  /// Otherwise every query keeps all that it sees.
  [[nodiscard]] bool needs_scores() const { return problem_.most_keys > problem_.top_k; }

  [[nodiscard]] std::size_t workspace_bytes() const { return queries_ * query_bytes_; }
  [[nodiscard]] std::size_t rows_start() const {
    return workspace_bytes() - (sizeof(Candidate) * queries_ * pitch_);
  }

  /// Every query is in one slab at least.
  template <class Visit>
  void for_each_slab(Visit visit) const {
    for (int query = 0; query < problem_.queries; query += queries_) {
      int key = 0;
      do {
        visit(Slab{.queries = {query, min(query + queries_, problem_.queries)},
                   .keys = {key, min(key + keys_, problem_.most_keys)},
                   .carried = min(key, problem_.top_k),
                   .pitch = pitch_});
        key += keys_;
      } while (key < problem_.most_keys);
    }
  }

 private:
  const IndexProblem& problem_;
  int keys_;
  int queries_ = problem_.queries;
  int pitch_ = 0;
  std::size_t query_bytes_ = 0;
};

/// So that the tiles of queries make up to so many CTAs. No row gets more than a quarter: its
/// sieves would end before they had learnt much from one another.
inline int splits_for(const Slab& slab, int tiles, int ctas) {
  return clamp(ctas / max(tiles, 4), 1, most_splits(slab.keys.size()));
}

}  // namespace tilewright::cuda::indexer
