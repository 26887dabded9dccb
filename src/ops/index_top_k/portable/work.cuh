// What the indexer's kernels share: a CTA's query, and its row of the slab.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "cuda/tile/damage.cuh"
#include "ops/index_top_k/portable/plan.h"
#include "ops/route/scores.h"

namespace tilewright::cuda::indexer {

/// A score, as an integer in the same order.
using Rank = routing::Key;

struct Params {
  IndexProblem problem;
  Slab slab;
  Divisor splits;  ///< CTAs that score a row.
  Rank* ranks;

  [[nodiscard]] TW_DEVICE Rank* row_of(int query) const {
    return ranks + (std::int64_t{query - slab.queries.begin} * slab.pitch);
  }
};

/// A query that belongs to no request, or whose indices cannot be right, has no keys.
struct Query {
  int request = 0, keys = 0;
  bool is_poisoned = false;
};

/// For a whole CTA. It does not look at the block table.
TW_DEVICE Query locate(const IndexProblem& problem, int query) {
  const Boundaries boundaries = problem.boundaries();
  const int keys = problem.keys_of(query);
  const Damage damage = cta_find_damage(boundaries);
  int segment = 0;
  TW_NO_UNROLL for (int first = 0; first < boundaries.count;
                    first += static_cast<int>(blockDim.x)) {
    const int own = first + static_cast<int>(threadIdx.x);
    segment += __syncthreads_count(boundaries.end_of(own, damage) <= query);
  }
  if (damage.touches(segment)) return {.is_poisoned = true};
  if (segment == 0 || segment > problem.requests) return {};
  if (keys < 0 || (keys > 0 && problem.cache.pages == 0)) return {.is_poisoned = true};
  return {.request = segment - 1, .keys = keys};
}

/// The keys that one CTA scores for one query. It has none if the query keeps all that it sees.
class Share {
 public:
  /// For a whole CTA.
  explicit TW_DEVICE Share(const Params& params) : params_(params) {
    const auto cta = static_cast<int>(blockIdx.x);
    query = params.slab.queries.begin + (cta / params.splits);
    const int visible = params.problem.keys_of(query);
    const Range own = params.slab.share(visible, cta % params.splits, params.splits.value());
    if (visible <= params.problem.top_k || own.size() == 0) return;
    const Query found = locate(params.problem, query);
    request = found.request;
    if (found.keys > 0) keys = own;
  }

  /// Whatever a key past the share or on a bad page reads, it lies in the pool. The selection
  /// reports bad pages.
  [[nodiscard]] TW_DEVICE int clamped(int key) const { return min(key, keys.end - 1); }
  [[nodiscard]] TW_DEVICE int safe_page(int page) const {
    return page >= 0 && page < params_.problem.cache.pages ? page : 0;
  }

  TW_DEVICE void store(int key, float score) const {
    if (key >= keys.end) return;
    params_.row_of(query)[params_.slab.carried + key - params_.slab.keys.begin] =
        routing::key_of(score);
  }

  int query, request = 0;
  Range keys;

 private:
  const Params& params_;
};

/// fmaxf() would turn NaN into 0.
TW_DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

}  // namespace tilewright::cuda::indexer
