// The operators of index_top_k for any GPU.
#include <memory>
#include <string_view>

#include "ops/index_top_k/op.h"
#include "ops/index_top_k/portable/fma_scores.cuh"
#include "ops/index_top_k/portable/mma_scores.cuh"
#include "ops/index_top_k/portable/slab_operator.cuh"

namespace tilewright::cuda {
namespace indexer {
namespace {

class MmaOperator final : public SlabOperator {
 public:
  MmaOperator() : SlabOperator("portable.index_mma", Backend::kPortable, kMmaThreads, 1e6) {}

 private:
  [[nodiscard]] std::string_view objection(const IndexProblem& problem) const override {
    return objection_of_mma(problem);
  }

  /// e4m3 queries are widened to fp16, which takes the fewest instructions.
  [[nodiscard]] Kernel scorer_for(const IndexProblem& problem) const override {
    const bool is_coded = size_of(problem.cache.tensor.dtype) == 1;
    if (problem.q.dtype == DType::kBFloat16) {
      return {is_coded ? mma_scores_kernel<BFloat16, true> : mma_scores_kernel<BFloat16, false>,
              kMmaThreads};
    }
    return {is_coded ? mma_scores_kernel<Half, true> : mma_scores_kernel<Half, false>, kMmaThreads};
  }
};

class FmaOperator final : public SlabOperator {
 public:
  FmaOperator() : SlabOperator("portable.index_fma", Backend::kPortable, 32, 1e4) {}

 private:
  [[nodiscard]] std::string_view objection(const IndexProblem& /*problem*/) const override {
    return {};
  }
  [[nodiscard]] Kernel scorer_for(const IndexProblem& /*problem*/) const override {
    return {fma_scores_kernel, 32 * kFmaWarps};
  }
};

}  // namespace
}  // namespace indexer

void add_portable_operators(OperatorList<IndexProblem>& list) {
  list.push_back(std::make_unique<indexer::MmaOperator>());
  list.push_back(std::make_unique<indexer::FmaOperator>());
}

}  // namespace tilewright::cuda
