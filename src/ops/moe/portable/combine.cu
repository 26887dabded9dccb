// Sums each token's results by weight: the last step of an expert layer.
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/moe/op.h"
#include "ops/moe/portable/span_sum.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kWarps = 4;

struct CombineParams {
  CombineProblem problem;
  int first_cached_row;
};

/// The grid's first axis has the tokens, and its second shares out each one's spans.
template <class Element, bool Ragged>
__global__ void __launch_bounds__(32 * kWarps)
    combine_kernel(const __grid_constant__ CombineParams params) {
  const CombineProblem& problem = params.problem;
  const auto token = static_cast<int>(blockIdx.x);
  pdl_prologue();
  TW_NO_UNROLL for (auto start =
                        static_cast<int>((blockIdx.y * kWarps) + (threadIdx.x / 32)) * kSpanColumns;
                    start < problem.hidden;
                    start += static_cast<int>(gridDim.y) * kWarps * kSpanColumns) {
    SpanSum<Element, Ragged> sum(problem, start);
    TW_NO_UNROLL for (int first = 0; first < problem.top_k; first += 32) {
      const LaneChoice own = LaneChoice::load(problem, token, first);
      const int count = min(problem.top_k - first, 32);
      sum.add(own, count, [] {});
      sum.discard(own, count, params.first_cached_row);
    }
    sum.store(token);
  }
}

template <class Element>
auto kernel_for(const CombineProblem& problem) {
  return problem.hidden % kChunkSize != 0 ? combine_kernel<Element, true>
                                          : combine_kernel<Element, false>;
}

class CombineOperator final : public RowOperator<CombineProblem> {
 public:
  CombineOperator() : RowOperator({.name = "portable.combine", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const CombineProblem& problem,
                            const Target& /*target*/) const override {
    return microseconds_to_move((problem.top_k + 1.0) * problem.tokens * problem.hidden *
                                size_of(problem.out.dtype));
  }

  void run(const CombineProblem& problem, const Launch& launch) const override {
    auto* kernel = kernel_for<float>(problem);
    if (problem.out.dtype == DType::kFloat16) kernel = kernel_for<Half>(problem);
    if (problem.out.dtype == DType::kBFloat16) kernel = kernel_for<BFloat16>(problem);
    const int across = min(ceil_div(problem.hidden, kWarps * kSpanColumns), 64);
    launch_with_pdl(kernel, {.grid = dim3(problem.tokens, across), .threads = 32 * kWarps}, launch,
                    {.problem = problem, .first_cached_row = first_cached_row(problem)});
  }
};

}  // namespace

void add_portable_operators(OperatorList<CombineProblem>& list) {
  list.push_back(std::make_unique<CombineOperator>());
}

}  // namespace tilewright::cuda
