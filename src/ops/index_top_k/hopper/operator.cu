// index_top_k on Hopper: the portable selection, after scores by wgmma.
#include <memory>
#include <string_view>

#include "ops/index_top_k/hopper/wgmma_scores.cuh"
#include "ops/index_top_k/op.h"
#include "ops/index_top_k/portable/slab_operator.cuh"

namespace tilewright::cuda {
namespace indexer {
namespace {

class WgmmaOperator final : public SlabOperator {
 public:
  WgmmaOperator() : SlabOperator("hopper.index", Backend::kHopper, kMmaThreads, 2e6) {}

 private:
  [[nodiscard]] std::string_view objection(const IndexProblem& problem) const override {
    return objection_of_mma(problem);
  }

  [[nodiscard]] Kernel scorer_for(const IndexProblem& problem) const override {
    const bool is_coded = size_of(problem.cache.tensor.dtype) == 1;
    if (problem.q.dtype == DType::kBFloat16) {
      return is_coded ? scorer<BFloat16, true>(problem) : scorer<BFloat16, false>(problem);
    }
    if (problem.q.dtype == DType::kFloat8E4M3 && problem.fast_accum)
      return scorer<E4M3Pair, true>(problem);
    return is_coded ? scorer<Half, true>(problem) : scorer<Half, false>(problem);
  }

  /// A CTA takes long to start and to close, so there are only two waves.
  template <class Element, bool Coded>
  static Kernel scorer(const IndexProblem& problem) {
    const int most = kMostHeadTiles / ceil_div(max(problem.heads, 1), kTileHeads);
    const int queries = clamp(problem.queries / max(problem.requests, 1), 1, most);
    return {.function = wgmma_scores_kernel<Element, Coded>,
            .threads = kMmaThreads,
            .tile_queries = queries,
            .shared_bytes = sizeof(typename WgmmaScorer<Element, Coded>::Storage),
            .ctas_per_sm = 6};
  }
};

}  // namespace
}  // namespace indexer

void add_hopper_operators(OperatorList<IndexProblem>& list) {
  list.push_back(std::make_unique<indexer::WgmmaOperator>());
}

}  // namespace tilewright::cuda
