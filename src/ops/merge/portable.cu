// Merges two partial attention results on a GPU, in one pass over memory.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>

#include "cuda/runtime.h"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/merge/op.h"
#include "ops/merge/problem.h"

namespace tilewright::cuda {
namespace {

struct MergeParams {
  MergeProblem problem;
  RowWalk walk;
};

/// What each side contributes to a row.
struct Shares {
  bool has_a, has_b;
  float of_a, of_b, lse;

  TW_DEVICE Shares(float lse_a, float lse_b)
      : has_a(lse_a != -INFINITY), has_b(lse_b != -INFINITY) {
    const bool overflowed = lse_a == INFINITY || lse_b == INFINITY;
    const float gap = overflowed ? NAN : fabsf(lse_a - lse_b);
    const float lesser = has_a || has_b ? expf(-gap) : 0.0F;
    const float greater_share = 1.0F / (1.0F + lesser);
    of_a = lse_a >= lse_b ? greater_share : lesser * greater_share;
    of_b = lse_a >= lse_b ? lesser * greater_share : greater_share;
    lse = fmaxf(lse_a, lse_b) + log1pf(lesser);
  }

  /// An empty side is left out, not multiplied by zero: it may hold NaN.
  [[nodiscard]] TW_DEVICE float blend(float a, float b) const {
    return fmaf(of_a, has_a ? a : 0.0F, has_b ? of_b * b : 0.0F);
  }
};

template <class Element>
__global__ void __launch_bounds__(RowWalk::kThreads)
    merge_kernel(const __grid_constant__ MergeParams params) {
  const MergeProblem& problem = params.problem;
  params.walk.for_each_row([&](std::int64_t index) {
    const std::int64_t row = index % problem.rows;
    const std::int64_t head = index / problem.rows % problem.heads;
    const std::int64_t request = index / problem.rows / problem.heads;
    const auto lse_in = [&](const Strided& tensor) -> float& {
      return static_cast<float*>(tensor.data)[tensor.offset(request, head, row)];
    };
    const float lse_a = lse_in(problem.lse_a);
    const float lse_b = lse_in(problem.lse_b);

    params.walk.for_each_chunk(problem.dim, [&](std::int64_t column) {
      const auto count = static_cast<int>(problem.dim - column);
      const auto at = [&](const Strided& tensor) {
        return tensor.offset(request, head, row, column);
      };
      // Both loads start before the LSEs are needed, so that all four are in flight together.
      const auto chunk_a = Chunk<Element>::load(problem.out_a, at(problem.out_a), count);
      const auto chunk_b = Chunk<Element>::load(problem.out_b, at(problem.out_b), count);
      const Shares shares(lse_a, lse_b);
      float a[kChunkSize];
      float b[kChunkSize];
      chunk_a.to(a);
      chunk_b.to(b);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) a[i] = shares.blend(a[i], b[i]);
      Chunk<Element>::from(a).store(problem.out, at(problem.out), count);
    });
    if (params.walk.leads_row()) lse_in(problem.lse) = Shares(lse_a, lse_b).lse;
  });
}

/// The kernel walks rows first and heads second. They play the same part, so exchanging them lets
/// it follow the output's order in memory.
MergeProblem in_memory_order(MergeProblem problem) {
  if (std::abs(problem.out.row) <= std::abs(problem.out.head)) return problem;
  std::swap(problem.heads, problem.rows);
  for (Strided* tensor : {&problem.out_a, &problem.out_b, &problem.out, &problem.lse_a,
                          &problem.lse_b, &problem.lse}) {
    std::swap(tensor->head, tensor->row);
  }
  return problem;
}

std::int64_t row_count(const MergeProblem& problem) {
  return std::int64_t{problem.batch} * problem.heads * problem.rows;
}

class MergeOperator final : public RowOperator<MergeProblem> {
 public:
  MergeOperator() : RowOperator({.name = "portable.merge", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const MergeProblem& problem, const Target& /*target*/) const override {
    return microseconds_to_move(3.0 * static_cast<double>(row_count(problem)) * problem.dim *
                                size_of(problem.out.dtype));
  }

  void run(const MergeProblem& problem, const Launch& launch) const override {
    const MergeParams params{.problem = in_memory_order(problem),
                             .walk = RowWalk(row_count(problem), problem.dim)};
    auto* kernel = merge_kernel<float>;
    if (problem.out.dtype == DType::kFloat16) kernel = merge_kernel<Half>;
    if (problem.out.dtype == DType::kBFloat16) kernel = merge_kernel<BFloat16>;
    launch_kernel(kernel, params.walk.shape(), launch, params);
  }
};

}  // namespace

void add_portable_operators(OperatorList<MergeProblem>& list) {
  list.push_back(std::make_unique<MergeOperator>());
}

}  // namespace tilewright::cuda
