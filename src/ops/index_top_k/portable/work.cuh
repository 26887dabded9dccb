// What the indexer's kernels share: a CTA's query, and its row of the slab.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/element.cuh"
#include "ops/index_top_k/portable/plan.h"

namespace tilewright::cuda::indexer {

struct Params {
  IndexProblem problem;
  Slab slab;
  Divisor splits;        ///< CTAs that score a row.
  int tile_queries = 1;  ///< That a CTA scores.
  std::byte* headers;
  Candidate* rows;

  [[nodiscard]] TW_DEVICE Range own_queries() const {
    const int first = slab.queries.begin + (static_cast<int>(blockIdx.x) / splits * tile_queries);
    return {.begin = first, .end = min(first + tile_queries, slab.queries.end)};
  }

  [[nodiscard]] TW_DEVICE Tally& tally_of(int query) const {
    const int offset = (query - slab.queries.begin) * header_bytes(splits.value());
    return *reinterpret_cast<Tally*>(headers + offset);
  }
  [[nodiscard]] TW_DEVICE Segment* segments_of(int query) const {
    return reinterpret_cast<Segment*>(&tally_of(query) + 1);
  }
  /// Where its candidates start in `rows`.
  [[nodiscard]] TW_DEVICE int row_of(int query) const {
    return (query - slab.queries.begin) * slab.pitch;
  }
  [[nodiscard]] TW_DEVICE int own_split() const { return static_cast<int>(blockIdx.x) % splits; }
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

  /// Each of so many warps takes a run of the keys, 32 at a time. All have the same number of
  /// steps, so the last runs may lie past the share's end.
  [[nodiscard]] TW_DEVICE int steps(int warps) const { return ceil_div(keys.size(), 32 * warps); }
  [[nodiscard]] TW_DEVICE int first_key(int warp, int warps) const {
    return keys.begin + (32 * warp * steps(warps));
  }

  int request = 0;
  Range queries, keys;

 private:
  [[nodiscard]] TW_DEVICE Range own_part(int visible) const {
    if (visible <= params_.problem.top_k) return {};
    return params_.slab.share(visible, params_.own_split(), params_.splits.value());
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
