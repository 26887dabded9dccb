// What the GPU operators of index_top_k share. They differ in how they score.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "core/operator.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/vector_rows.h"
#include "ops/index_top_k/portable/select.cuh"

namespace tilewright::cuda::indexer {

struct Kernel {
  void (*function)(Params);
  int threads;
  int tile_queries = 1;
  int shared_bytes = 0;
  int ctas_per_sm = 12;  ///< Several waves, so that requests of unequal length even out.
};

/// Scores and sifts a slab, and chooses from what is left of it, until all slabs are done.
class SlabOperator : public Operator<IndexProblem> {
 public:
  SlabOperator(std::string name, Backend backend, int keys, double macs_per_microsecond)
      : Operator(
            {.name = std::move(name), .backend = backend, .tile_rows = 1, .tile_columns = keys}),
        rate_(macs_per_microsecond) {}

  [[nodiscard]] std::string_view refusal(const IndexProblem& problem,
                                         const Target& target) const final {
    if (info().backend == Backend::kHopper && target.sm != 90)
      return "needs compute capability 9.0";
    return target.sm < 80 ? "needs a GPU of compute capability 8.0 or later" : objection(problem);
  }

  [[nodiscard]] double cost(const IndexProblem& problem, const Target& target) const final {
    return (problem.most_keys + 1.0) * problem.queries * problem.heads * problem.cache.dim /
           (rate_ * target.processors);
  }

  [[nodiscard]] std::size_t workspace_size(const IndexProblem& problem,
                                           const Target& target) const final {
    return SlabPlan(problem, target.processors).workspace_bytes();
  }

  void run(const IndexProblem& problem, const Launch& launch) const final {
    const SlabPlan plan(problem, launch.target.processors);
    const Kernel scorer = scorer_for(problem);
    auto* workspace = static_cast<std::byte*>(launch.workspace);
    Params params{.problem = problem,
                  .tile_queries = scorer.tile_queries,
                  .headers = workspace,
                  .rows = reinterpret_cast<Candidate*>(workspace + plan.rows_start())};
    plan.for_each_slab([&](const Slab& slab) {
      const int queries = slab.queries.size();
      params.slab = slab;
      if (plan.needs_scores()) {
        const int tiles = ceil_div(queries, scorer.tile_queries);
        const int splits = splits_for(slab, tiles, scorer.ctas_per_sm * launch.target.processors);
        params.splits = Divisor(splits);
        LaunchShape shape = grid_of(tiles * splits, scorer.threads);
        shape.shared_bytes = scorer.shared_bytes;
        launch_with_pdl(clear_header_kernel, grid_of(queries, kClearThreads), launch, params);
        launch_with_pdl(scorer.function, shape, launch, params);
      }
      launch_with_pdl(select_kernel, grid_of(queries, kSelectThreads), launch, params);
    });
  }

 private:
  [[nodiscard]] virtual std::string_view objection(const IndexProblem& problem) const = 0;
  [[nodiscard]] virtual Kernel scorer_for(const IndexProblem& problem) const = 0;

  double rate_;  ///< On one SM. Only the order among operators matters.
};

/// Why KeyStream cannot read a problem, or an empty view.
inline std::string_view objection_of_mma(const IndexProblem& problem) {
  const Strided& q = problem.q;
  if (q.dtype == DType::kFloat32) return "takes no fp32";
  if (problem.cache.dim != kMaxIndexDim) return "needs a head dim of 128";
  const bool fits =
      has_vector_rows(q.data, q.column, {q.head, q.row}) && problem.cache.is_aligned_to(16);
  return fits ? "" : "needs contiguous, aligned rows in q and k_cache";
}

}  // namespace tilewright::cuda::indexer
