// The indexer's scores by mma.sync. Keys are the MMA's rows and heads its columns (swap-AB), so
// most of a key's sum over heads stays in one thread. Only Q lies in shared memory.
#pragma once

#include <cstdint>

#include "cuda/pdl.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "ops/index_top_k/portable/key_stream.cuh"
#include "ops/index_top_k/portable/sieve.cuh"

namespace tilewright::cuda::indexer {

template <class Element, bool Coded>
class MmaScorer {
 public:
  struct Storage {
    uint4 queries[kMaxIndexHeads / 8][kOwnChunks][32];  ///< As B operands, by lane.
    float2 weights[kMaxIndexHeads / 2];
    Sieve<1, kMmaWarps>::Storage sieve;
  };

  TW_DEVICE MmaScorer(const Params& params, const Share& share, Storage& storage)
      : problem_(params.problem),
        share_(share),
        storage_(storage),
        keys_(problem_, share, first_key_of_warp(share)),
        sieve_(params, share, storage.sieve) {}

  TW_DEVICE void run() {
    stage_queries();
    __syncthreads();
    const int steps = share_.steps(kMmaWarps);
    int first = first_key_of_warp(share_);
    TW_NO_UNROLL for (int step = 1; step <= steps; ++step, first += kStepKeys) {
      const float scale = keys_.advance(first, step == steps);
      sieve_.offer(0, keys_.own_key(first), score() * scale);
      sieve_.after(step);
    }
    sieve_.close();
  }

 private:
  [[nodiscard]] TW_DEVICE int query() const { return share_.queries.begin; }
  [[nodiscard]] TW_DEVICE int padded_heads() const { return round_up(problem_.heads, 16); }

  /// Heads that pad the last tile repeat a real one, with a weight of 0.
  TW_DEVICE void stage_queries() const {
    static_assert(kMmaThreads == 32 * kOwnChunks && kMmaThreads == kMaxIndexHeads);
    const auto chunk = static_cast<int>(threadIdx.x / 32);
#pragma unroll 8
    for (int tile = 0; tile < padded_heads() / 8; ++tile) {
      const int head = min((8 * tile) + (lane_index() / 4), problem_.heads - 1);
      storage_.queries[tile][chunk][lane_index()] =
          keys_.query_chunk(problem_.q, query(), head, chunk);
    }
    const auto head = static_cast<int>(threadIdx.x);
    reinterpret_cast<float*>(storage_.weights)[head] = weight_of(problem_, query(), head);
  }

  /// Of the lane's own key, before its scale.
  TW_DEVICE float score() {
    float totals[kOwnRows] = {};
    TW_NO_UNROLL for (int first_tile = 0; first_tile < padded_heads() / 8; first_tile += 2) {
      Accumulator<16> dots[2] = {};
      TW_UNROLL for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        const uint4 left = storage_.queries[first_tile][chunk][lane_index()];
        const uint4 right = storage_.queries[first_tile + 1][chunk][lane_index()];
        const std::uint32_t heads[2][4] = {{left.x, left.y, right.x, right.y},
                                           {left.z, left.w, right.z, right.w}};
        TW_UNROLL for (int step = 0; step < 2; ++step) {
          TW_UNROLL for (int i = 0; i < 2; ++i) {
            const std::uint32_t* keys = keys_.fragments[i].step((2 * chunk) + step);
            ptx::mma_sync<Element>(dots[i].values, keys, heads[step]);
            ptx::mma_sync<Element>(dots[i].values + 4, keys, heads[step] + 2);
          }
        }
      }
      TW_UNROLL for (int tile = 0; tile < 2; ++tile) {
        const float2 weights = storage_.weights[(4 * (first_tile + tile)) + quad_lane()];
        TW_UNROLL for (int row = 0; row < kOwnRows; ++row) {
          const Accumulator<16>& own = dots[row / 2];
          totals[row] = fmaf(weights.x, relu(own.at(row % 2, 2 * tile)), totals[row]);
          totals[row] = fmaf(weights.y, relu(own.at(row % 2, (2 * tile) + 1)), totals[row]);
        }
      }
    }
    return keys_.own_total(totals);
  }

  const IndexProblem& problem_;
  const Share& share_;
  Storage& storage_;
  KeyStream<Element, Coded> keys_;
  Sieve<1, kMmaWarps> sieve_;
};

template <class Element, bool Coded>
__global__ void __launch_bounds__(kMmaThreads, Coded ? 3 : 2)
    mma_scores_kernel(const __grid_constant__ Params params) {
  __shared__ typename MmaScorer<Element, Coded>::Storage storage;
  pdl_prologue();
  const Share share(params);
  if (share.keys.size() > 0) MmaScorer<Element, Coded>(params, share, storage).run();
}

}  // namespace tilewright::cuda::indexer
