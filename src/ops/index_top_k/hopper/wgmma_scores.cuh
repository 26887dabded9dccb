// The indexer's scores by wgmma. A CTA is one warpgroup, which holds 128 keys in registers as the A
// operand, and multiplies them by 64 heads at a time of up to four queries. There is no pipeline:
// while one CTA sums over its heads, the SM's others use the tensor cores.
//
// fp8 is widened to fp16, unless `fast_accum` allows fp8 MMAs. Those are twice as fast, but sum
// with about 14 bits, which changes the choice among keys that fp32 tells apart.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/pdl.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/index_top_k/portable/key_stream.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kTileHeads = 64;
inline constexpr int kMostHeadTiles = 4;  ///< In a CTA, over all its queries.

template <int Columns>
struct HeadTiles {
  SharedTile<kTileHeads, Columns> queries[kMostHeadTiles];
  /// By lane of a quad, in the order of its columns.
  float4 weights[kMostHeadTiles][kTileHeads / 16][4];
};

template <class Element, bool Coded>
class WgmmaScorer {
 public:
  using Keys = KeyStream<Element, Coded>;
  using Storage = HeadTiles<Keys::kColumns>;

  TW_DEVICE WgmmaScorer(const IndexProblem& problem, const Share& share, Storage& tiles)
      : problem_(problem),
        share_(share),
        tiles_(tiles),
        head_tiles_(ceil_div(problem.heads, kTileHeads)),
        keys_(problem, share) {}

  TW_DEVICE void run() {
    const int queries = uniform(share_.queries.size());
    TW_NO_UNROLL for (int tile = 0; tile < queries * head_tiles_; ++tile) stage(tile);
    ptx::fence_async_proxy();
    __syncthreads();
    const int end = uniform(share_.keys.end);
    TW_NO_UNROLL for (int first = uniform(share_.keys.begin); first < end; first += kMmaThreads) {
      const float scale = keys_.advance(first);
      TW_NO_UNROLL for (int query = 0; query < queries; ++query) {
        float sums[kOwnRows] = {};
        TW_NO_UNROLL for (int i = 0; i < head_tiles_; ++i)
            add_heads((query * head_tiles_) + i, sums);
        share_.store(share_.queries.begin + query, keys_.own_key(first),
                     keys_.own_total(sums) * scale);
        __syncwarp();
      }
      keys_.prefetch(first);
      __syncwarp();
    }
    __syncthreads();
  }

 private:
  /// Heads that pad a tile repeat a real one, with a weight of 0.
  TW_DEVICE void stage(int tile) const {
    const int query = share_.queries.begin + (tile / head_tiles_);
    const int first_head = tile % head_tiles_ * kTileHeads;
    const auto thread = static_cast<int>(threadIdx.x);
    const int chunk = thread / 32;
    auto& to = tiles_.queries[tile];
    _Pragma("unroll 4") for (int first = 0; first < kTileHeads; first += 8) {
      const int row = first + (lane_index() / 4);
      const uint4 words =
          keys_.query_chunk(problem_.q, query, min(first_head + row, problem_.heads - 1), chunk);
      TW_UNROLL for (int i = 0; i < Keys::kChunkWords; ++i) {
        uint4& place = to.chunk(row, 8 * ((Keys::kChunkWords * chunk) + i));
        (&place.x)[quad_lane()] = (&words.x)[i];
      }
    }
    if (thread < kTileHeads) {
      const int column = fragment_column(/*lane=*/thread / 4, (thread / 16 * 4) + (thread % 4));
      reinterpret_cast<float*>(tiles_.weights[tile])[thread] =
          weight_of(problem_, query, first_head + column);
    }
  }

  TW_DEVICE void add_heads(int tile, float (&sums)[kOwnRows]) {
    const auto& heads = tiles_.queries[uniform(tile)];
    const Descriptor right = heads.descriptor();
    TW_UNROLL for (int block = 0; block < 2; ++block) {
      Accumulator<kTileHeads> dots;
      ptx::discard(dots.values);
      ptx::pin(keys_.fragments[block].pairs);
      ptx::wgmma_fence();
      TW_UNROLL for (int step = 0; step < Keys::kColumns / 16; ++step) {
        issue_step<Element, false>(dots, keys_.fragments[block].step(step),
                                   right.at(heads.offset(0, 16 * step)), step > 0);
      }
      ptx::wgmma_commit();
      finish<0>(dots);
      TW_UNROLL for (int i = 0; i < dots.kPerRow; i += 4) {
        const float4 four = tiles_.weights[tile][i / 4][quad_lane()];
        const float weights[4] = {four.x, four.y, four.z, four.w};
        TW_UNROLL for (int j = 0; j < 4; ++j) {
          TW_UNROLL for (int half = 0; half < 2; ++half) {
            float& sum = sums[(2 * block) + half];
            sum = fmaf(weights[j], relu(dots.at(half, i + j)), sum);
          }
        }
      }
      ptx::pin(sums);
    }
  }

  const IndexProblem& problem_;
  const Share& share_;
  Storage& tiles_;
  const int head_tiles_;
  Keys keys_;
};

template <class Element, bool Coded>
constexpr int kCtasPerSm = !Coded                               ? 2
                           : KeyStream<Element, Coded>::kWidens ? 3
                                                                : 4;

template <class Element, bool Coded>
__global__ void __launch_bounds__(kMmaThreads, (kCtasPerSm<Element, Coded>))
    wgmma_scores_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  pdl_prologue();
  TW_NO_UNROLL for (Range left = params.own_queries(); left.size() > 0;) {
    const Share share(params, left);
    if (uniform(share.keys.size()) > 0) {
      using Scorer = WgmmaScorer<Element, Coded>;
      Scorer(params.problem, share, *reinterpret_cast<Scorer::Storage*>(shared_memory)).run();
    }
    left.begin = uniform(share.queries.end);
  }
}

}  // namespace tilewright::cuda::indexer
