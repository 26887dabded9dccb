// The append step on any GPU: which of its two kernels takes a problem.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/append_attention/append.h"
#include "ops/append_attention/portable/aligned.cuh"
#include "ops/append_attention/portable/general.cuh"

namespace tilewright::cuda {
namespace append {
namespace {

constexpr int kMostParts = 65535;  ///< CTAs for one token: a grid's height.

bool starts_a_chunk(const void* address, DType dtype) {
  return reinterpret_cast<std::uintptr_t>(address) % min(kChunkSize * size_of(dtype), 16) == 0;
}

bool is_chunked(const Strided& tensor) {
  return tensor.column == 1 && starts_a_chunk(tensor.data, tensor.dtype) &&
         (tensor.batch | tensor.head | tensor.row) % kChunkSize == 0;
}

bool fits_aligned_kernel(const AppendProblem& problem) {
  const auto fits = [&](const Matrix& factors) {
    return factors.data == nullptr ||
           ((factors.dtype == problem.attention.q.dtype || factors.dtype == DType::kFloat32) &&
            factors.column == 1 && factors.row % kChunkSize == 0 &&
            starts_a_chunk(factors.data, factors.dtype));
  };
  const auto group_fits = [&](const HeadGroup& group) {
    return is_chunked(group.source) && is_chunked(group.destination) && fits(group.norm) &&
           (group.width | group.pairs) % kChunkSize == 0 && group.width <= 32 * kThreadDims;
  };
  return size_of(problem.attention.q.dtype) == 2 && problem.heads <= kMostParts &&
         fits(problem.transform.cos_sin) && std::ranges::all_of(problem.groups, group_fits);
}

template <class Element>
auto aligned_kernel_for(const AttentionProblem& attention) {
  const bool quantises = attention.k.dtype != attention.q.dtype || !attention.k_scale.is_one() ||
                         !attention.v_scale.is_one();
  return quantises ? aligned_kernel<Element, true> : aligned_kernel<Element, false>;
}

class AppendOperator final : public RowOperator<AppendProblem> {
 public:
  AppendOperator() : RowOperator({.name = "portable.append", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const AppendProblem& problem, const Target& /*target*/) const override {
    const AttentionProblem& attention = problem.attention;
    return microseconds_to_move(2.0 * attention.q_rows * problem.heads * attention.dim *
                                size_of(attention.q.dtype));
  }

  void run(const AppendProblem& problem, const Launch& launch) const override {
    const AttentionProblem& attention = problem.attention;
    const auto shape_for = [&](int cta_heads) {
      const int parts = min(ceil_div(problem.heads, cta_heads), kMostParts);
      return LaunchShape{.grid = dim3(attention.q_rows + 1, parts), .threads = kThreads};
    };
    if (!fits_aligned_kernel(problem)) {
      launch_with_pdl(general_kernel, shape_for(kWarps * kThreadHeads), launch, problem);
      return;
    }
    const int head_threads = ceil_div(max(attention.dim, attention.value_dim), kThreadDims);
    const auto shift = static_cast<int>(std::bit_width(static_cast<unsigned>(head_threads - 1)));
    launch_with_pdl(attention.q.dtype == DType::kFloat16 ? aligned_kernel_for<Half>(attention)
                                                         : aligned_kernel_for<BFloat16>(attention),
                    shape_for((kThreads >> shift) * kThreadHeads), launch,
                    {.problem = problem, .head_shift = shift});
  }
};

}  // namespace
}  // namespace append

void add_portable_operators(OperatorList<AppendProblem>& list) {
  list.push_back(std::make_unique<append::AppendOperator>());
}

}  // namespace tilewright::cuda
