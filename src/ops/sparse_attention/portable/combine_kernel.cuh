// Joins the partial results of split-KV. A CTA takes one head of a query, and a thread one chunk.
#pragma once

#include <cmath>

#include "cuda/pdl.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/sparse_attention/portable/work.cuh"

namespace tilewright::cuda::sparse {

inline constexpr int kCombineThreads = kMaxValueDim / kChunkSize;

static __global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Params params) {
  pdl_prologue();
  const SparseAttentionProblem& problem = params.problem;
  const auto query = static_cast<int>(blockIdx.x / problem.heads);
  const auto head = static_cast<int>(blockIdx.x % problem.heads);
  const int splits = params.splits.value();

  Denominator own{.peak = -INFINITY, .sum = 0.0F};
  if (lane_index() < splits) own = params.denominator(query, head, lane_index());
  Denominator whole = own;
  TW_UNROLL for (int distance = 1; distance < kMostSplits; distance *= 2) {
    whole.peak = fmaxf(whole.peak, __shfl_xor_sync(kAllLanes, whole.peak, distance));
  }
  const float own_weight = weight_of(own.peak, whole.peak);
  whole.sum *= own_weight;
  TW_UNROLL for (int distance = 1; distance < kMostSplits; distance *= 2) {
    whole.sum += __shfl_xor_sync(kAllLanes, whole.sum, distance);
  }

  // Spare threads repeat the first chunk, so that every lane takes part in the shuffles.
  const int column = static_cast<int>(threadIdx.x) * kChunkSize;
  const int count = problem.value_dim - column;
  const float* partials = static_cast<const float*>(params.results.data) +
                          params.results.offset(0, head, query, count > 0 ? column : 0);
  float sums[kChunkSize] = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const auto chunk =
        *reinterpret_cast<const Chunk<float>*>(partials + (split * params.results.batch));
    float values[kChunkSize];
    chunk.to(values);
    const float weight = __shfl_sync(kAllLanes, own_weight, split);
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  }

  const float factor = close_row(problem, query, head, whole, threadIdx.x == 0);
  TW_UNROLL for (float& sum : sums) sum *= factor;
  store_floats(sums, problem.out, problem.out.offset(0, head, query, column), count);
}

}  // namespace tilewright::cuda::sparse
