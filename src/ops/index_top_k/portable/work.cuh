// What the indexer's kernels share: a CTA's query, and its row of the slab.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/element.cuh"
#include "ops/index_top_k/portable/plan.h"
#include "ops/route/scores.h"

namespace tilewright::cuda::indexer {

/// A score, as an integer in the same order.
using Rank = routing::Key;

struct Params {
  IndexProblem problem;
  Slab slab;
  Divisor top_k;
  Divisor splits;        ///< CTAs that score a row.
  int tile_queries = 1;  ///< That a CTA scores.
  Rank* ranks;

  [[nodiscard]] TW_DEVICE Range own_queries() const {
    const int first = slab.queries.begin + (static_cast<int>(blockIdx.x) / splits * tile_queries);
    return {.begin = first, .end = min(first + tile_queries, slab.queries.end)};
  }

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
  const Damage damage = warp_find_damage(boundaries);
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

/// The keys that one CTA scores, for some queries of one request. It has none if they keep all that
/// they see.
class Share {
 public:
  /// For a whole CTA. It takes as many of `candidates`, from the first, as belong together.
  TW_DEVICE Share(const Params& params, Range candidates)
      : queries{.begin = candidates.begin, .end = candidates.begin + 1}, params_(params) {
    const IndexProblem& problem = params.problem;
    // Unless ptxas sees that lanes agree, it takes all the code after a barrier as divergent.
    int visible = __shfl_sync(kAllLanes, problem.keys_of(queries.begin), 0);
    if (candidates.size() == 1 && own_part(visible).size() == 0) return;
    const Query found = locate(problem, queries.begin);
    if (found.keys == 0) return;
    request = found.request;
    if (candidates.size() > 1) {
      queries.end = problem.cu_seqlens_q.clamped(request + 1, queries.end, candidates.end);
      TW_NO_UNROLL for (int query = queries.begin + 1; query < queries.end; ++query) {
        visible = max(visible, problem.keys_of(query));
      }
    }
    keys = own_part(visible);
  }
  explicit TW_DEVICE Share(const Params& params) : Share(params, params.own_queries()) {}

  /// Whatever a key past the share or on a bad page reads, it lies in the pool. The selection
  /// reports bad pages.
  [[nodiscard]] TW_DEVICE int clamped(int key) const { return min(key, keys.end - 1); }
  [[nodiscard]] TW_DEVICE int safe_page(int page) const {
    return page >= 0 && page < params_.problem.cache.pages ? page : 0;
  }

  [[nodiscard]] TW_DEVICE Rank* rank_of(int query, int key) const {
    return params_.row_of(query) + (params_.slab.carried + key - params_.slab.keys.begin);
  }
  [[nodiscard]] TW_DEVICE std::int64_t pitch() const { return params_.slab.pitch; }

  TW_DEVICE void store(int query, int key, float score) const {
    if (key < keys.end) *rank_of(query, key) = routing::key_of(score);
  }

  int request = 0;
  Range queries, keys;

 private:
  [[nodiscard]] TW_DEVICE Range own_part(int visible) const {
    if (visible <= params_.problem.top_k) return {};
    const int split = static_cast<int>(blockIdx.x) % params_.splits;
    return params_.slab.share(visible, split, params_.splits.value());
  }

  const Params& params_;
};

/// A head that does not exist has 0.
TW_DEVICE float weight_of(const IndexProblem& problem, int query, int head) {
  const Matrix& weights = problem.weights;
  return head < problem.heads ? load_float(weights, weights.offset(0, query, head)) : 0.0F;
}

/// fmaxf() would turn NaN into 0.
TW_DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

}  // namespace tilewright::cuda::indexer
