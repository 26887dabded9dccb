// The indexer's scores on tensor cores, for aligned keys of 128 dims.
//
// Keys are the MMA's rows and heads its columns (swap-AB), so most of a key's sum over heads stays
// in one thread. A dot product may take its dims in any order, so a lane's part of a key is simply
// what it can load in whole vectors. Keys thus go from global memory straight into fragments, and
// warps never wait for each other. Only Q lies in shared memory, with its dims in the same order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/pdl.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/float8.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"
#include "ops/sparse_cache/device_key.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kMmaThreads = 128;

/// `Element` is what the MMA takes. `Coded` keys are e4m3, and otherwise they are of Element.
template <class Element, bool Coded>
class MmaScorer {
  static constexpr int kOwnChunks = kMaxIndexDim / kChunkSize / 4;  ///< Four lanes share a row.

 public:
  struct Storage {
    uint4 queries[kMaxIndexHeads / 8][kOwnChunks][32];  ///< As B operands, by lane.
    float2 weights[kMaxIndexHeads / 2];
  };

  TW_DEVICE MmaScorer(const IndexProblem& problem, const Share& share, Storage& storage)
      : problem_(problem), share_(share), storage_(storage) {}

  TW_DEVICE void run() {
    // Lanes 4g to 4g + 3 multiply keys g, g + 8, g + 16 and g + 24. Each finds and stores one.
    int first = share_.keys.begin + static_cast<int>(threadIdx.x / 32 * 32);
    const int own = (lane_index() / 4) + (8 * quad_lane());
    look_up(first + own);
    fetch(first + own);
    if (problem_.q.dtype == DType::kFloat8E4M3) {
      stage_queries<Float8E4M3>();
    } else {
      stage_queries<Element>();
    }
    __syncthreads();

    TW_NO_UNROLL for (; first < share_.keys.end; first += kMmaThreads) {
      const float scale = take_keys();
      if (first + kMmaThreads < share_.keys.end) fetch(first + kMmaThreads + own);
      share_.store(first + own, score() * scale);
    }
  }

 private:
  static constexpr int kRows = 4;  ///< Keys of which a lane has a part.
  static constexpr int kVectors = kOwnChunks / (Coded ? 2 : 1);  ///< Its loads for each.

  static TW_DEVICE int quad_lane() { return lane_index() % 4; }
  [[nodiscard]] TW_DEVICE int padded_heads() const { return round_up(problem_.heads, 16); }

  /// Where a lane's chunk lies among the dims. The four lanes' vectors are neighbours in memory.
  static TW_DEVICE int first_dim(int chunk) {
    constexpr int kPerVector = kOwnChunks / kVectors;
    return ((((chunk / kPerVector * 4) + quad_lane()) * kPerVector) + (chunk % kPerVector)) *
           kChunkSize;
  }

  /// Heads that pad the last tile repeat a real one, with a weight of 0.
  template <class Stored>
  TW_DEVICE void stage_queries() const {
    static_assert(kMmaThreads == 32 * kOwnChunks && kMmaThreads == kMaxIndexHeads);
    const auto chunk = static_cast<int>(threadIdx.x / 32);
    const Strided& q = problem_.q;
#pragma unroll 8
    for (int tile = 0; tile < padded_heads() / 8; ++tile) {
      const int head = min((8 * tile) + (lane_index() / 4), problem_.heads - 1);
      const Stored* from =
          static_cast<const Stored*>(q.data) + q.offset(0, head, share_.query) + first_dim(chunk);
      uint4& to = storage_.queries[tile][chunk][lane_index()];
      if constexpr (std::is_same_v<Stored, Element>) {
        to = *reinterpret_cast<const uint4*>(from);
      } else {
        const uint2 codes = *reinterpret_cast<const uint2*>(from);
        to = widen<Element, /*IsE4M3=*/true>(codes.x, codes.y);
      }
    }
    const auto head = static_cast<int>(threadIdx.x);
    const Matrix& weights = problem_.weights;
    reinterpret_cast<float*>(storage_.weights)[head] =
        head < problem_.heads ? load_float(weights, weights.offset(0, share_.query, head)) : 0.0F;
  }

  TW_DEVICE void look_up(int key) {
    page_ = PendingIndex(problem_.block_table, share_.request,
                         share_.clamped(key) / problem_.cache.page_size);
  }

  /// Starts to load the keys whose pages have been looked up, and looks up the warp's next.
  TW_DEVICE void fetch(int key) {
    constexpr KeyFormat kFormat = format_of(CacheLayout::kIndexer);
    const KeyCache& cache = problem_.cache;
    const Place place{.page = share_.safe_page(page_.value(problem_.block_table)),
                      .row = share_.clamped(key) % cache.page_size};
    std::int64_t offset = cache.offset(place) * (Coded ? 1 : 2);
    if (Coded && !cache.is_plain()) {
      offset = cache.offset({.page = place.page}) + kFormat.codes_at(place.row);
      scale_ = *reinterpret_cast<const float*>(
          cache.page_start(place.page) + kFormat.scales_at(place.row, cache.page_size.value()));
    }
    TW_UNROLL for (int row = 0; row < kRows; ++row) {
      const auto* from =
          reinterpret_cast<const uint4*>(static_cast<const std::byte*>(cache.tensor.data) +
                                         __shfl_sync(kAllLanes, offset, row, 4));
      TW_UNROLL for (int i = 0; i < kVectors; ++i) loaded_[row][i] = from[(4 * i) + quad_lane()];
    }
    look_up(key + kMmaThreads);
  }

  /// Turns what has been loaded into A operands. Returns the scale of the lane's own key, which
  /// commutes with ReLU once its sign has gone into the codes.
  TW_DEVICE float take_keys() {
    if (Coded && __any_sync(kAllLanes, scale_ < 0.0F)) [[unlikely]] {
      TW_UNROLL for (int row = 0; row < kRows; ++row) {
        const std::uint32_t signs = __shfl_sync(kAllLanes, scale_, row, 4) < 0.0F ? 0x80808080U : 0;
        TW_UNROLL for (uint4& v : loaded_[row]) {
          v = {v.x ^ signs, v.y ^ signs, v.z ^ signs, v.w ^ signs};
        }
      }
    }
    TW_UNROLL for (int row = 0; row < kRows; ++row) {
      TW_UNROLL for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        uint4 pairs = loaded_[row][chunk * kVectors / kOwnChunks];
        if constexpr (Coded) {
          pairs = chunk % 2 == 0 ? widen<Element, /*IsE4M3=*/true>(pairs.x, pairs.y)
                                 : widen<Element, /*IsE4M3=*/true>(pairs.z, pairs.w);
        }
        FragmentA<kMaxIndexDim>& keys = keys_[row / 2];
        keys.at(row % 2, (8 * chunk) + 0) = pairs.x;
        keys.at(row % 2, (8 * chunk) + 2) = pairs.y;
        keys.at(row % 2, (8 * chunk) + 4) = pairs.z;
        keys.at(row % 2, (8 * chunk) + 6) = pairs.w;
      }
    }
    return fabsf(scale_);
  }

  /// Of the lane's own key, before its scale.
  TW_DEVICE float score() {
    float totals[kRows] = {};
    TW_NO_UNROLL for (int first_tile = 0; first_tile < padded_heads() / 8; first_tile += 2) {
      Accumulator<16> dots[2] = {};
      TW_UNROLL for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        const uint4 left = storage_.queries[first_tile][chunk][lane_index()];
        const uint4 right = storage_.queries[first_tile + 1][chunk][lane_index()];
        const std::uint32_t heads[2][4] = {{left.x, left.y, right.x, right.y},
                                           {left.z, left.w, right.z, right.w}};
        TW_UNROLL for (int step = 0; step < 2; ++step) {
          TW_UNROLL for (int i = 0; i < 2; ++i) {
            const std::uint32_t* keys = keys_[i].step((2 * chunk) + step);
            ptx::mma_sync<Element>(dots[i].values, keys, heads[step]);
            ptx::mma_sync<Element>(dots[i].values + 4, keys, heads[step] + 2);
          }
        }
      }
      TW_UNROLL for (int tile = 0; tile < 2; ++tile) {
        const float2 weights = storage_.weights[(4 * (first_tile + tile)) + quad_lane()];
        TW_UNROLL for (int row = 0; row < kRows; ++row) {
          const Accumulator<16>& own = dots[row / 2];
          totals[row] = fmaf(weights.x, relu(own.at(row % 2, 2 * tile)), totals[row]);
          totals[row] = fmaf(weights.y, relu(own.at(row % 2, (2 * tile) + 1)), totals[row]);
        }
      }
    }
    float own = 0.0F;
    TW_UNROLL for (int row = 0; row < kRows; ++row) {
      const float total = sum_across_row(totals[row]);
      if (row == quad_lane()) own = total;
    }
    return own;
  }

  const IndexProblem& problem_;
  const Share& share_;
  Storage& storage_;
  PendingIndex page_;
  float scale_ = 1.0F;
  uint4 loaded_[kRows][kVectors];
  FragmentA<kMaxIndexDim> keys_[2];
};

template <class Element, bool Coded>
__global__ void __launch_bounds__(kMmaThreads, Coded ? 3 : 2)
    mma_scores_kernel(const __grid_constant__ Params params) {
  __shared__ typename MmaScorer<Element, Coded>::Storage storage;
  pdl_prologue();
  const Share share(params);
  if (share.keys.size() > 0) MmaScorer<Element, Coded>(params.problem, share, storage).run();
}

}  // namespace tilewright::cuda::indexer
