// The operators of index_top_k for any GPU. They differ in how they score.
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "cuda/pdl.cuh"
#include "cuda/tile/vector_rows.h"
#include "ops/index_top_k/op.h"
#include "ops/index_top_k/portable/fma_scores.cuh"
#include "ops/index_top_k/portable/mma_scores.cuh"
#include "ops/index_top_k/portable/select.cuh"

namespace tilewright::cuda {
namespace indexer {
namespace {

struct Kernel {
  void (*function)(Params);
  int threads;
};

/// Scores a slab and selects from it, until no slab is left.
class SlabOperator : public Operator<IndexProblem> {
 public:
  SlabOperator(std::string name, int keys, double macs_per_microsecond)
      : Operator({.name = "portable." + std::move(name),
                  .backend = Backend::kPortable,
                  .tile_rows = 1,
                  .tile_columns = keys}),
        rate_(macs_per_microsecond) {}

  [[nodiscard]] std::string_view refusal(const IndexProblem& problem,
                                         const Target& target) const final {
    return target.sm < 80 ? "needs a GPU of compute capability 8.0 or later" : objection(problem);
  }

  [[nodiscard]] double cost(const IndexProblem& problem, const Target& target) const final {
    return (problem.most_keys + 1.0) * problem.queries * problem.heads * problem.cache.dim /
           (rate_ * target.processors);
  }

  [[nodiscard]] std::size_t workspace_size(const IndexProblem& problem,
                                           const Target& /*target*/) const final {
    return SlabPlan(problem).workspace_bytes();
  }

  void run(const IndexProblem& problem, const Launch& launch) const final {
    const SlabPlan plan(problem);
    const Kernel scorer = scorer_for(problem);
    Params params{.problem = problem, .ranks = static_cast<Rank*>(launch.workspace)};
    plan.for_each_slab([&](const Slab& slab) {
      params.slab = slab;
      if (plan.needs_scores()) {
        const int splits = splits_for(slab, launch.target.processors);
        params.splits = Divisor(splits);
        launch_with_pdl(scorer.function, grid_of(slab.queries.size() * splits, scorer.threads),
                        launch, params);
      }
      launch_with_pdl(select_kernel, grid_of(slab.queries.size(), kSelectThreads), launch, params);
    });
  }

 private:
  [[nodiscard]] virtual std::string_view objection(const IndexProblem& problem) const = 0;
  [[nodiscard]] virtual Kernel scorer_for(const IndexProblem& problem) const = 0;

  double rate_;  ///< On one SM. Only the order among operators matters.
};

class MmaOperator final : public SlabOperator {
 public:
  MmaOperator() : SlabOperator("index_mma", kMmaThreads, 1e6) {}

 private:
  [[nodiscard]] std::string_view objection(const IndexProblem& problem) const override {
    const Strided& q = problem.q;
    if (q.dtype == DType::kFloat32) return "takes no fp32";
    if (problem.cache.dim != kMaxIndexDim) return "needs a head dim of 128";
    const bool fits =
        has_vector_rows(q.data, q.column, {q.head, q.row}) && problem.cache.is_aligned_to(16);
    return fits ? "" : "needs contiguous, aligned rows in q and k_cache";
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
  FmaOperator() : SlabOperator("index_fma", 32, 1e4) {}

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
