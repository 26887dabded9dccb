// The indexer's scores in fp32, for any type, head dim, strides and alignment. A lane has a key,
// and a warp every eighth head.
#pragma once

#include "cuda/pdl.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/sieve.cuh"
#include "ops/sparse_cache/device_key.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kFmaWarps = 8;

static __global__ void __launch_bounds__(32 * kFmaWarps)
    fma_scores_kernel(const __grid_constant__ Params params) {
  __shared__ float keys[32][kMaxIndexDim + 1];  // An odd pitch gives each lane its own bank.
  __shared__ float heads[kFmaWarps][kMaxIndexDim];
  __shared__ float totals[kFmaWarps][32];
  __shared__ Sieve<1, 1>::Storage sieve_storage;
  pdl_prologue();
  const Share share(params);
  if (share.keys.size() == 0) return;
  const Sieve<1, 1> sieve(params, share, sieve_storage);
  const IndexProblem& problem = params.problem;
  const int dim = problem.cache.dim;
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const int lane = lane_index();

  TW_NO_UNROLL for (int first = share.keys.begin; first < share.keys.end; first += 32) {
    TW_NO_UNROLL for (int i = warp; i < 32; i += kFmaWarps) {
      Place place = problem.place_of(share.request, share.clamped(first + i));
      place.page = share.safe_page(place.page);
      TW_NO_UNROLL for (int d = lane; d < dim; d += 32) {
        keys[i][d] = load_key_value(problem.cache, place, d);
      }
    }
    __syncthreads();

    float total = 0.0F;
    TW_NO_UNROLL for (int head = warp; head < problem.heads; head += kFmaWarps) {
      TW_NO_UNROLL for (int d = lane; d < dim; d += 32) {
        heads[warp][d] = load_value(problem.q, problem.q.offset(0, head, share.queries.begin, d));
      }
      __syncwarp();
      float dot = 0.0F;
      for (int d = 0; d < dim; ++d) dot = fmaf(heads[warp][d], keys[lane][d], dot);
      __syncwarp();
      const float weight =
          load_float(problem.weights, problem.weights.offset(0, share.queries.begin, head));
      total = fmaf(weight, relu(dot), total);
    }
    totals[warp][lane] = total;
    __syncthreads();

    if (warp == 0) {
      TW_UNROLL for (int other = 1; other < kFmaWarps; ++other) total += totals[other][lane];
      sieve.offer(0, first + lane, total);
    }
    sieve.after(1 + ((first - share.keys.begin) / 32));
  }
  sieve.close();
}

}  // namespace tilewright::cuda::indexer
