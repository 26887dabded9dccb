// Sparse attention in fp32, for any type, layout, strides and alignment. A warp has a head. Its
// lanes take a key each for Q K, and every 32nd column for P V.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/pdl.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/sparse_attention/portable/work.cuh"

namespace tilewright::cuda::sparse {

inline constexpr int kFmaRows = kThreads / 32;

struct FmaStorage {
  float rows[kFmaRows][kMaxKeyDim];        ///< Q, and in the end the sums of P V.
  float keys[kBlockKeys][kMaxKeyDim + 1];  ///< An odd pitch gives each lane its own bank.
  float marks[kBlockKeys];
  float factors[kFmaRows];
};

class FmaAttention {
 public:
  TW_DEVICE FmaAttention(const Params& params, FmaStorage& storage)
      : params_(params), storage_(storage), work_(params) {}

  TW_DEVICE void run() {
    const SparseAttentionProblem& problem = params_.problem;
    const int head = min(work_.first_head + row(), problem.heads - 1);
    for (int d = lane_index(); d < problem.dim; d += 32) {
      storage_.rows[row()][d] = load_float(problem.q, problem.q.offset(0, head, work_.query, d));
    }
    TW_NO_UNROLL for (int block = work_.blocks.begin; block < work_.blocks.end; ++block) {
      gather(block);
      __syncthreads();
      attend(logit_of(score(), params_.scale, storage_.marks[lane_index()]));
      __syncthreads();
    }

    if (lane_index() == 0) storage_.factors[row()] = work_.close(row(), row_);
    TW_UNROLL for (int i = 0; i < kOwnColumns; ++i) storage_.rows[row()][column(i)] = sums_[i];
    __syncthreads();
    work_.store(storage_.rows, storage_.factors);
  }

 private:
  static constexpr int kOwnColumns = kMaxValueDim / 32;
  static constexpr int kExactChunk = 32;  ///< A longer running sum would show in an fp32 result.

  static TW_DEVICE int row() { return static_cast<int>(threadIdx.x / 32); }
  static TW_DEVICE int column(int i) { return (32 * i) + lane_index(); }

  TW_DEVICE void gather(int block) const {
    TW_NO_UNROLL for (int i = row(); i < kBlockKeys; i += kFmaRows) {
      const ListedKey key = work_.resolve(work_.look_up(block, i));
      if (lane_index() == 0) storage_.marks[i] = key.mark;
      TW_NO_UNROLL for (int d = lane_index(); d < params_.problem.dim; d += 32) {
        storage_.keys[i][d] = key.exists() ? load_key_value(key.cache, key.place, d) : 0.0F;
      }
    }
  }

  [[nodiscard]] TW_DEVICE float score() const {
    const int dim = params_.problem.dim;
    float total = 0.0F;
    TW_NO_UNROLL for (int first = 0; first < dim; first += kExactChunk) {
      float sum = 0.0F;
      for (int d = first; d < min(first + kExactChunk, dim); ++d) {
        sum = fmaf(storage_.rows[row()][d], storage_.keys[lane_index()][d], sum);
      }
      total += sum;
    }
    return total;
  }

  TW_DEVICE void attend(float logit) {
    float peak = fmaxf(row_.peak, logit);
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    }
    const float own_weight = weight_of(logit, peak);
    float total = 0.0F;
    float sums[kOwnColumns] = {};
    TW_NO_UNROLL for (int key = 0; key < kBlockKeys; ++key) {
      const float weight = __shfl_sync(kAllLanes, own_weight, key);
      total += weight;
      TW_UNROLL for (int i = 0; i < kOwnColumns; ++i) {
        if (column(i) >= params_.problem.value_dim) continue;
        sums[i] = fmaf(weight, storage_.keys[key][column(i)], sums[i]);
      }
    }
    const float factor = weight_of(row_.peak, peak);
    row_ = {.peak = peak, .sum = fmaf(row_.sum, factor, total)};
    TW_UNROLL for (int i = 0; i < kOwnColumns; ++i) sums_[i] = fmaf(sums_[i], factor, sums[i]);
  }

  const Params& params_;
  FmaStorage& storage_;
  const Work<kFmaRows> work_;
  float sums_[kOwnColumns] = {};
  Denominator row_{.peak = -INFINITY, .sum = 0.0F};
};

static __global__ void __launch_bounds__(kThreads, 2)
    fma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  pdl_prologue();
  FmaAttention(params, *reinterpret_cast<FmaStorage*>(memory)).run();
}

}  // namespace tilewright::cuda::sparse
