// One warp's share of a CombineProblem: a span of one token's columns.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuda/ptx/discard.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/moe/portable/routing_weight.cuh"
#include "ops/moe/problem.h"

namespace tilewright::cuda {

inline constexpr int kSpanColumns = 512;

/// The results from this row on should still be in an H100's L2 when they are summed. Nothing reads
/// them again, so they are discarded: to write them back would take twice as long as to read them.
inline int first_cached_row(const CombineProblem& problem) {
  constexpr std::int64_t kCachedBytes = 40 << 20;
  const int rows = problem.tokens * problem.top_k;
  const std::int64_t row_bytes = std::int64_t{problem.hidden} * size_of(problem.out.dtype);
  if (row_bytes % ptx::kLineBytes != 0) return rows;  // Lines would lie in two warps' spans.
  return rows - static_cast<int>(min<std::int64_t>(kCachedBytes / row_bytes, rows));
}

/// Up to 32 of a token's choices, one in each lane. One with no row has no weight either.
struct LaneChoice {
  int row = -1;
  float weight = 0.0F;

  static TW_DEVICE LaneChoice load(const CombineProblem& problem, int token, int first) {
    const int k = min(first + lane_index(), problem.top_k - 1);
    const int row = problem.row_of_choice[(token * problem.top_k) + k];
    const float weight = weight_of(problem.weights, token, k);
    return k == first + lane_index() && row >= 0 ? LaneChoice{row, weight} : LaneChoice{};
  }
};

/// If not `Ragged`, rows end with a whole chunk. A span that starts past their end does nothing.
template <class Element, bool Ragged>
class SpanSum {
 public:
  TW_DEVICE SpanSum(const CombineProblem& problem, int start)
      : problem_(problem), start_(start), column_(start + (lane_index() * kChunkSize)) {}

  /// Adds the first `count` lanes' choices, in order. meanwhile() runs behind the first loads.
  template <class Meanwhile>
  TW_DEVICE void add(LaneChoice own, int count, Meanwhile meanwhile) {
    TW_NO_UNROLL for (int first = 0; first < count; first += kBatch) {
      Chunk<Element> chunks[kBatch][kChunks] = {};
      TW_UNROLL for (int k = 0; k < kBatch; ++k) {
        const int row = __shfl_sync(kAllLanes, own.row, first + k);
        TW_UNROLL for (int i = 0; i < kChunks; ++i) {
          if (row >= 0 && left_of(i) > 0) chunks[k][i] = load(row, i);
        }
      }
      if (first == 0) meanwhile();
      TW_UNROLL for (int k = 0; k < kBatch; ++k) {
        const float weight = __shfl_sync(kAllLanes, own.weight, first + k);
        TW_UNROLL for (int i = 0; i < kChunks; ++i) {
          float terms[kChunkSize];
          chunks[k][i].to(terms);
          TW_UNROLL for (int j = 0; j < kChunkSize; ++j) sums_[i][j] =
              fmaf(weight, terms[j], sums_[i][j]);
        }
      }
    }
  }

  /// After add(), for the same choices.
  TW_DEVICE void discard(LaneChoice own, int count, int first_cached_row) const {
    constexpr int kLineColumns = ptx::kLineBytes / sizeof(Element);
    constexpr int kLines = kSpanColumns / kLineColumns;
    const int column = start_ + (lane_index() % kLines * kLineColumns);
    __syncwarp();
    TW_NO_UNROLL for (int first = 0; first < count; first += 32 / kLines) {
      const int row = __shfl_sync(kAllLanes, own.row, first + (lane_index() / kLines));
      if (row >= first_cached_row && column < problem_.hidden) ptx::discard_line(at(row, column));
    }
  }

  TW_DEVICE void store(int token) {
    const Matrix& residual = problem_.residual;
    TW_UNROLL for (int i = 0; i < kChunks; ++i) {
      if (left_of(i) <= 0) break;
      const int count = Ragged ? left_of(i) : kChunkSize;
      const int column = column_ + (i * kPitch);
      if (residual.data != nullptr) {
        float terms[kChunkSize];
        load_floats(terms, residual, residual.offset(0, token, column), count);
        TW_UNROLL for (int j = 0; j < kChunkSize; ++j) sums_[i][j] += terms[j];
      }
      Chunk<Element>::from(sums_[i]).store(problem_.out, problem_.out.offset(0, token, column),
                                           count);
    }
  }

 private:
  static constexpr int kPitch = 32 * kChunkSize;  ///< Between a thread's chunks.
  static constexpr int kChunks = kSpanColumns / kPitch;
  /// The choices whose results are in flight together.
  static constexpr int kBatch = Ragged ? 2 : 16 / sizeof(Element);

  /// The columns from a chunk's first to the row's end.
  [[nodiscard]] TW_DEVICE int left_of(int chunk) const {
    return problem_.hidden - column_ - (chunk * kPitch);
  }
  [[nodiscard]] TW_DEVICE Element* at(int row, int column) const {
    return static_cast<Element*>(problem_.rows.data) + (row * problem_.rows.row) + column;
  }

  /// As a stream, so that results from memory do not push the cached ones out of L2.
  [[nodiscard]] TW_DEVICE Chunk<Element> load(int row, int chunk) const {
    const int column = column_ + (chunk * kPitch);
    if constexpr (Ragged) {
      return Chunk<Element>::load(problem_.rows, problem_.rows.offset(0, row, column),
                                  left_of(chunk));
    } else {
      uint4 vectors[sizeof(Chunk<Element>) / sizeof(uint4)];
      const auto* from = reinterpret_cast<const uint4*>(at(row, column));
      TW_UNROLL for (uint4& vector : vectors) vector = __ldcs(from++);
      Chunk<Element> loaded;
      memcpy(&loaded, vectors, sizeof(loaded));
      return loaded;
    }
  }

  const CombineProblem& problem_;
  int start_, column_;
  float sums_[kChunks][kChunkSize] = {};
};

}  // namespace tilewright::cuda
