// Sums each token's results by weight: the last step of an expert layer.
#include <cstdint>
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/moe/op.h"
#include "ops/moe/portable/routing_weight.cuh"

namespace tilewright::cuda {
namespace {

/// The choices whose rows a thread has in flight at once.
constexpr int kBatch = 8;

struct CombineParams {
  CombineProblem problem;
  RowWalk walk;
};

template <class Element>
__global__ void __launch_bounds__(RowWalk::kThreads)
    combine_kernel(const __grid_constant__ CombineParams params) {
  const CombineProblem& problem = params.problem;
  pdl_prologue();
  params.walk.for_each_row([&](std::int64_t token) {
    const std::int32_t* own_rows = problem.row_of_choice + (token * problem.top_k);
    params.walk.for_each_chunk(problem.hidden, [&](std::int64_t column) {
      const auto count = static_cast<int>(problem.hidden - column);
      float sums[kChunkSize] = {};
      TW_NO_UNROLL for (int first = 0; first < problem.top_k; first += kBatch) {
        int rows[kBatch];
        TW_UNROLL for (int k = 0; k < kBatch; ++k) {
          rows[k] = first + k < problem.top_k ? own_rows[first + k] : -1;
        }
        float weights[kBatch];
        load_weights(weights, problem.weights, token, first, problem.top_k);
        Chunk<Element> chunks[kBatch];
        TW_UNROLL for (int k = 0; k < kBatch; ++k) {
          if (rows[k] < 0) continue;
          chunks[k] =
              Chunk<Element>::load(problem.rows, problem.rows.offset(0, rows[k], column), count);
        }
        TW_UNROLL for (int k = 0; k < kBatch; ++k) {
          if (rows[k] < 0) continue;
          float terms[kChunkSize];
          chunks[k].to(terms);
          TW_UNROLL for (int i = 0; i < kChunkSize; ++i) sums[i] =
              fmaf(weights[k], terms[i], sums[i]);
        }
      }
      if (problem.residual.data != nullptr) {
        float terms[kChunkSize];
        load_floats(terms, problem.residual, problem.residual.offset(0, token, column), count);
        TW_UNROLL for (int i = 0; i < kChunkSize; ++i) sums[i] += terms[i];
      }
      Chunk<Element>::from(sums).store(problem.out, problem.out.offset(0, token, column), count);
    });
  });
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
    const CombineParams params{.problem = problem, .walk = RowWalk(problem.tokens, problem.hidden)};
    auto* kernel = combine_kernel<float>;
    if (problem.out.dtype == DType::kFloat16) kernel = combine_kernel<Half>;
    if (problem.out.dtype == DType::kBFloat16) kernel = combine_kernel<BFloat16>;
    launch_with_pdl(kernel, params.walk.shape(), launch, params);
  }
};

}  // namespace

void add_portable_operators(OperatorList<CombineProblem>& list) {
  list.push_back(std::make_unique<CombineOperator>());
}

}  // namespace tilewright::cuda
