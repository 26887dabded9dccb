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

  /// In decode no two queries share keys, and two waves of long CTAs keep most loads in flight.
  [[nodiscard]] Kernel scorer_for(const IndexProblem& problem) const override {
    const bool is_coded = size_of(problem.cache.tensor.dtype) == 1;
    const auto for_half =
        is_coded ? wgmma_scores_kernel<Half, true> : wgmma_scores_kernel<Half, false>;
    const auto for_bfloat16 =
        is_coded ? wgmma_scores_kernel<BFloat16, true> : wgmma_scores_kernel<BFloat16, false>;
    const int most = kMostHeadTiles / ceil_div(max(problem.heads, 1), kTileHeads);
    const int queries = clamp(problem.queries / max(problem.requests, 1), 1, most);
    return {.function = problem.q.dtype == DType::kBFloat16 ? for_bfloat16 : for_half,
            .threads = kMmaThreads,
            .tile_queries = queries,
            .shared_bytes = sizeof(HeadTiles),
            .ctas_per_sm = queries == 1 ? 6 : 24};
  }
};

}  // namespace
}  // namespace indexer

void add_hopper_operators(OperatorList<IndexProblem>& list) {
  list.push_back(std::make_unique<indexer::WgmmaOperator>());
}

}  // namespace tilewright::cuda
