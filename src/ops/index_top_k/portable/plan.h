// Cuts the matrix of scores into slabs that fit the workspace. A slab is scored, and then each of
// its rows is reduced to its best keys. Those are carried into the row's next slab, ahead of the
// new keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "ops/index_top_k/problem.h"

namespace tilewright::cuda::indexer {

inline constexpr int kSlabKeys = 1 << 20;   ///< Or top_k, so that what is carried is always full.
inline constexpr int kChunkKeys = 1 << 15;  ///< The scores that one CTA's registers hold.

struct Slab {
  Range queries, keys;
  int carried = 0;              ///< 0 in a row's first slab, and then top_k.
  int pitch = 0;                ///< Between rows of scores. Each starts a vector of four.
  bool has_shortlists = false;  ///< For the chunks of rows that have more than one.

  /// The part of the slab's keys that a query sees.
  [[nodiscard]] TW_HOST_DEVICE Range keys_below(int visible) const {
    return {.begin = keys.begin, .end = min(keys.end, visible)};
  }

  /// One CTA's part of those. Shares follow `visible`, however wide the table is.
  [[nodiscard]] TW_HOST_DEVICE Range share(int visible, int split, int splits) const {
    const Range seen = keys_below(visible);
    const int each = max(round_up(ceil_div(seen.size(), splits), kShareMultiple), kLeastShare);
    const int begin = seen.begin + (split * each);
    return {.begin = begin, .end = min(begin + each, seen.end)};
  }

  static constexpr int kShareMultiple = 128;
  static constexpr int kLeastShare = 512;  ///< Repays the load of Q.
};

class SlabPlan {
 public:
  explicit SlabPlan(const IndexProblem& problem)
      : problem_(problem), keys_(min(problem.most_keys, max(kSlabKeys, problem.top_k))) {
    if (!needs_scores()) return;
    const int scores = keys_ + (keys_ < problem.most_keys ? problem.top_k : 0);
    has_shortlists_ = scores > kChunkKeys && problem.top_k <= kChunkKeys / 4;
    pitch_ = round_up(scores + (has_shortlists_ ? 2 * problem.top_k : 0), 4);
    const auto fitting = static_cast<int>(kMaxIndexWorkspace / (pitch_ * sizeof(float)));
    queries_ = ceil_div(problem.queries, ceil_div(problem.queries, fitting));
  }

  /// Otherwise every query keeps all that it sees.
  [[nodiscard]] bool needs_scores() const { return problem_.most_keys > problem_.top_k; }

  [[nodiscard]] std::size_t workspace_bytes() const { return sizeof(float) * queries_ * pitch_; }

  /// Every query is in one slab at least.
  template <class Visit>
  void for_each_slab(Visit visit) const {
    for (int query = 0; query < problem_.queries; query += queries_) {
      int key = 0;
      do {
        visit(Slab{.queries = {query, min(query + queries_, problem_.queries)},
                   .keys = {key, min(key + keys_, problem_.most_keys)},
                   .carried = key == 0 ? 0 : problem_.top_k,
                   .pitch = pitch_,
                   .has_shortlists = has_shortlists_});
        key += keys_;
      } while (key < problem_.most_keys);
    }
  }

 private:
  const IndexProblem& problem_;
  int keys_;
  int queries_ = problem_.queries;
  int pitch_ = 0;
  bool has_shortlists_ = false;
};

/// So that the tiles of queries make up to so many CTAs.
inline int splits_for(const Slab& slab, int tiles, int ctas) {
  return clamp(ctas / tiles, 1, ceil_div(slab.keys.size(), Slab::kLeastShare));
}

}  // namespace tilewright::cuda::indexer
