// Brings the indexer's keys from global memory straight into MMA fragments, for aligned keys of 128
// dims. A warp takes 32 keys at a time, and never waits for another.
//
// A dot product may take its dims in any order, so a lane's part of a key is simply what it can
// load in whole vectors. Q must then have its dims in the same order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/float8.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/index_top_k/portable/work.cuh"
#include "ops/sparse_cache/device_key.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kMmaWarps = 4;
inline constexpr int kMmaThreads = 32 * kMmaWarps;
inline constexpr int kStepKeys = 32;
inline constexpr int kOwnChunks = kMaxIndexDim / kChunkSize / 4;  ///< Four lanes share a row.
inline constexpr int kOwnRows = 4;  ///< Keys of which a lane has a part.

TW_DEVICE int first_key_of_warp(const Share& share) {
  return share.first_key(static_cast<int>(threadIdx.x / 32), kMmaWarps);
}

TW_DEVICE int quad_lane() { return lane_index() % 4; }

/// `Element` is what the MMA takes, which may be E4M3Pair. `Coded` keys are e4m3, and otherwise
/// they are of Element.
template <class Element, bool Coded>
class KeyStream {
 public:
  static constexpr bool kWidens = Coded && !std::is_same_v<Element, E4M3Pair>;
  /// The registers that a chunk of eight dims takes in an MMA's operand.
  static constexpr int kChunkWords = Coded && !kWidens ? 2 : 4;
  static constexpr int kColumns = kMaxIndexDim * kChunkWords / 4;

  /// Starts to load the warp's keys, from `first` on.
  TW_DEVICE KeyStream(const IndexProblem& problem, const Share& share, int first)
      : problem_(problem), share_(share) {
    look_up(own_key(first));
    fetch(own_key(first));
  }

  /// Four neighbouring lanes multiply four keys together. Each finds one of them, and gets its
  /// score.
  static TW_DEVICE int own_key(int first) { return first + lane_index(); }

  /// Of the four lanes' sums for four keys, the total for the lane's own key.
  static TW_DEVICE float own_total(const float (&sums)[kOwnRows]) {
    const auto trade = [](float low, float high, int distance) {
      const bool is_high = (lane_index() & distance) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
    };
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
  }

  /// The dims of a head that go with the lane's chunk of a key.
  static TW_DEVICE uint4 query_chunk(const Strided& q, int query, int head, int chunk) {
    const std::int64_t offset = q.offset(0, head, query) + first_dim(chunk);
    if (!Coded || (kWidens && q.dtype != DType::kFloat8E4M3)) {
      return *reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(q.data) + offset);
    }
    const uint2 codes =
        *reinterpret_cast<const uint2*>(static_cast<const std::byte*>(q.data) + offset);
    return as_operand(codes.x, codes.y);
  }

  /// Puts the keys from `first` into `fragments`, and returns the scale of the lane's own.
  TW_DEVICE float advance(int first, bool is_last) {
    const float scale = take_keys();
    if (!is_last) fetch(own_key(first + kStepKeys));
    return scale;
  }

  /// Into L2: the keys that advance(first) has only looked up.
  TW_DEVICE void prefetch(int first) const {
    const int key = own_key(first + (2 * kStepKeys));
    const auto* start =
        static_cast<const std::byte*>(problem_.cache.tensor.data) + offset_of(place_of(key));
    TW_UNROLL for (int line = 0; line < (Coded ? 1 : 2); ++line)
        ptx::prefetch(start + (128 * line));
  }

  FragmentA<kColumns> fragments[2];

 private:
  static constexpr int kVectors = kOwnChunks / (Coded ? 2 : 1);  ///< A lane's loads for a key.

  static TW_DEVICE uint4 as_operand(std::uint32_t low, std::uint32_t high) {
    if constexpr (kWidens) {
      return widen<Element, /*IsE4M3=*/true>(low, high);
    } else {
      return {low, high};
    }
  }

  /// Where a lane's chunk lies among the dims. The four lanes' vectors are neighbours in memory.
  static TW_DEVICE int first_dim(int chunk) {
    constexpr int kPerVector = kOwnChunks / kVectors;
    return ((((chunk / kPerVector * 4) + quad_lane()) * kPerVector) + (chunk % kPerVector)) *
           kChunkSize;
  }

  TW_DEVICE void look_up(int key) {
    page_ = PendingIndex(problem_.block_table, share_.request,
                         share_.clamped(key) / problem_.cache.page_size);
  }

  /// Of the key that was last looked up.
  [[nodiscard]] TW_DEVICE Place place_of(int key) const {
    return {.page = share_.safe_page(page_.value(problem_.block_table)),
            .row = share_.clamped(key) % problem_.cache.page_size};
  }

  /// In bytes.
  [[nodiscard]] TW_DEVICE std::int64_t offset_of(Place place) const {
    const KeyCache& cache = problem_.cache;
    if (!Coded || cache.is_plain()) return cache.offset(place) * (Coded ? 1 : 2);
    return cache.offset({.page = place.page}) +
           format_of(CacheLayout::kIndexer).codes_at(place.row);
  }

  /// Starts to load the keys whose pages have been looked up, and looks up the warp's next.
  TW_DEVICE void fetch(int key) {
    const KeyCache& cache = problem_.cache;
    const Place place = place_of(key);
    const std::int64_t offset = offset_of(place);
    if (Coded && !cache.is_plain()) {
      constexpr KeyFormat kFormat = format_of(CacheLayout::kIndexer);
      scale_ = *reinterpret_cast<const float*>(
          cache.page_start(place.page) + kFormat.scales_at(place.row, cache.page_size.value()));
    }
    TW_UNROLL for (int row = 0; row < kOwnRows; ++row) {
      const auto* from =
          reinterpret_cast<const uint4*>(static_cast<const std::byte*>(cache.tensor.data) +
                                         __shfl_sync(kAllLanes, offset, row, 4));
      TW_UNROLL for (int i = 0; i < kVectors; ++i) loaded_[row][i] = from[(4 * i) + quad_lane()];
    }
    look_up(key + kStepKeys);
  }

  /// Turns what has been loaded into A operands. Returns the scale of the lane's own key, which
  /// commutes with ReLU once its sign has gone into the codes.
  TW_DEVICE float take_keys() {
    if (Coded && __any_sync(kAllLanes, scale_ < 0.0F)) [[unlikely]] {
      TW_UNROLL for (int row = 0; row < kOwnRows; ++row) {
        const std::uint32_t signs = __shfl_sync(kAllLanes, scale_, row, 4) < 0.0F ? 0x80808080U : 0;
        TW_UNROLL for (uint4& v : loaded_[row]) {
          v = {v.x ^ signs, v.y ^ signs, v.z ^ signs, v.w ^ signs};
        }
      }
    }
    TW_UNROLL for (int row = 0; row < kOwnRows; ++row) {
      TW_UNROLL for (int chunk = 0; chunk < kOwnChunks; ++chunk) {
        uint4 pairs = loaded_[row][chunk * kVectors / kOwnChunks];
        if constexpr (Coded) {
          pairs = chunk % 2 == 0 ? as_operand(pairs.x, pairs.y) : as_operand(pairs.z, pairs.w);
        }
        TW_UNROLL for (int i = 0; i < kChunkWords; ++i) {
          fragments[row / 2].at(row % 2, 2 * ((kChunkWords * chunk) + i)) = (&pairs.x)[i];
        }
      }
    }
    return fabsf(scale_);
  }

  const IndexProblem& problem_;
  const Share& share_;
  PendingIndex page_;
  float scale_ = 1.0F;
  uint4 loaded_[kOwnRows][kVectors];
};

}  // namespace tilewright::cuda::indexer
