// The indexer's scores by wgmma. A CTA is one warpgroup, which holds 128 keys in registers as the A
// operand, and multiplies them by 64 heads at a time of up to four queries. There is no pipeline:
// while one CTA sums over its heads, the SM's others use the tensor cores.
//
// fp8 is widened to fp16, unless `fast_accum` allows fp8 MMAs. Those are twice as fast, but sum
// with about 14 bits, which changes the choice among keys that fp32 tells apart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/pdl.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/index_top_k/portable/key_stream.cuh"
#include "ops/index_top_k/portable/sieve.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kTileHeads = 64;
inline constexpr int kMostHeadTiles = 4;  ///< In a CTA, over all its queries.

using TileSieve = Sieve<kMostHeadTiles, kMmaWarps>;

template <int Columns>
struct HeadTiles {
  SharedTile<kTileHeads, Columns> queries[kMostHeadTiles];
  /// By lane of a quad, in the order of its columns.
  float4 weights[kMostHeadTiles][kTileHeads / 16][4];
  TileSieve::Storage sieve;
};

template <class Element, bool Coded>
class WgmmaScorer {
 public:
  using Keys = KeyStream<Element, Coded>;
  using Storage = HeadTiles<Keys::kColumns>;

  TW_DEVICE WgmmaScorer(const Params& params, const Share& share, Storage& tiles)
      : problem_(params.problem),
        share_(share),
        tiles_(tiles),
        head_tiles_(ceil_div(problem_.heads, kTileHeads)),
        keys_(problem_, share, first_key_of_warp(share)),
        sieve_(params, share, tiles.sieve) {}

  template <bool MayUnroll>
  TW_DEVICE void run() {
    const int tiles = uniform(share_.queries.size()) * head_tiles_;
    TW_NO_UNROLL for (int tile = 0; tile < tiles; ++tile) stage(tile);
    ptx::fence_async_proxy();
    __syncthreads();
    const int steps = uniform(share_.steps(kMmaWarps));
    int first = uniform(first_key_of_warp(share_));
    TW_NO_UNROLL for (int step = 1; step <= steps; ++step, first += kStepKeys) {
      const float scale = keys_.advance(first, step == steps);
      float sums[kOwnRows] = {};
      int nth = 0;
      int query_end = head_tiles_;
      const auto offer = [&] {
        sieve_.offer(nth++, keys_.own_key(first), keys_.own_total(sums) * scale);
        query_end += head_tiles_;
        TW_UNROLL for (float& sum : sums) sum = 0.0F;
      };
      const auto add_tile = [&](int tile) {
        add_heads(tile, sums, /*meanwhile=*/[&] {
          if (tile > 0 && tile == query_end) offer();
        });
      };
      if constexpr (Keys::kWidens || !MayUnroll) {  // Unrolled, it would spill.
        TW_NO_UNROLL for (int tile = 0; tile < tiles; ++tile) add_tile(tile);
      } else {
        TW_UNROLL for (int tile = 0; tile < kMostHeadTiles; ++tile) {
          if (tile == tiles) break;
          add_tile(tile);
        }
      }
      offer();
      if (step + 2 <= steps) keys_.prefetch(first);
      sieve_.after(step);
    }
    sieve_.close();
    __syncthreads();
  }

 private:
  /// Blocks of 64 keys whose MMAs are issued together. Widened keys leave registers for one.
  static constexpr int kInFlight = kMaxIndexDim / Keys::kColumns;

  /// Dots of e4m3 are never infinite, so x + |x| is twice their ReLU, at twice the rate of a max.
  static constexpr bool kIsFloat8 = std::is_same_v<Element, E4M3Pair>;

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
          weight_of(problem_, query, first_head + column) * (kIsFloat8 ? 0.5F : 1.0F);
    }
  }

  template <class Meanwhile>
  TW_DEVICE void add_heads(int tile, float (&sums)[kOwnRows], Meanwhile meanwhile) {
    const auto& heads = tiles_.queries[tile];
    const Descriptor right = heads.descriptor();
    alignas(float4) float weights[kTileHeads / 4];
    TW_UNROLL for (int first = 0; first < 2; first += kInFlight) {
      Accumulator<kTileHeads> dots[kInFlight];
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        ptx::discard(dots[i].values);
        ptx::pin(keys_.fragments[first + i].pairs);
      }
      ptx::wgmma_fence();
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        TW_UNROLL for (int step = 0; step < Keys::kColumns / 16; ++step) {
          issue_step<Element, false>(dots[i], keys_.fragments[first + i].step(step),
                                     right.at(heads.offset(0, 16 * step)), step > 0);
        }
        ptx::wgmma_commit();
      }
      if (first == 0) {
        meanwhile();
        TW_UNROLL for (int i = 0; i < kTileHeads / 16; ++i) {
          reinterpret_cast<float4*>(weights)[i] = tiles_.weights[tile][i][quad_lane()];
        }
      }
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        i + 1 < kInFlight ? finish<1>(dots[i]) : finish<0>(dots[i]);
        dots[i].for_each([&](float dot, int half, int head) {
          float& sum = sums[(2 * (first + i)) + half];
          sum = fmaf(weights[head], kIsFloat8 ? dot + fabsf(dot) : relu(dot), sum);
        });
        ptx::pin(sums);
      }
    }
  }

  const IndexProblem& problem_;
  const Share& share_;
  Storage& tiles_;
  const int head_tiles_;
  Keys keys_;
  TileSieve sieve_;
};

constexpr int ctas_per_sm(bool coded) { return coded ? 3 : 2; }

template <class Element, bool Coded>
__global__ void __launch_bounds__(kMmaThreads, ctas_per_sm(Coded))
    wgmma_scores_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  pdl_prologue();
  const Range own = params.own_queries();
  // Returns the end of the queries that it has scored: those of one request.
  const auto score_from = [&]<bool IsFirst>(int query, std::bool_constant<IsFirst>) {
    Share share(params, {.begin = query, .end = own.end});
    for (int* value : {&share.request, &share.queries.end, &share.keys.begin, &share.keys.end}) {
      *value = uniform(*value);  // There are no other registers to spare for them.
    }
    if (share.keys.size() > 0) {
      using Scorer = WgmmaScorer<Element, Coded>;
      Scorer(params, share, *reinterpret_cast<Scorer::Storage*>(shared_memory))
          .template run</*MayUnroll=*/IsFirst>();
    }
    return share.queries.end;
  };
  // The first request is usually the only one. Outside the loop its code needs fewer registers.
  int query = score_from(own.begin, std::true_type());
  TW_NO_UNROLL while (query < own.end) query = score_from(query, std::false_type());
}

}  // namespace tilewright::cuda::indexer
