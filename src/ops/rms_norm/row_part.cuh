// An RMS norm's row, which its threads hold in registers between the sum of its squares and the
// scaling, so memory is read once. How a row is summed depends on its width alone, so its bits do
// not depend on the batch.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/divisor.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/vector_rows.h"
#include "ops/rms_norm/problem.h"

namespace tilewright::cuda::norm {

inline constexpr int kHeld = 2;  ///< Chunks in each thread's registers.
inline constexpr int kLeastThreads = 128;
inline constexpr int kMostThreads = 1024;  ///< A row wider than they can hold is read twice.

struct NormParams {
  explicit NormParams(const RmsNormProblem& problem)
      : problem(problem),
        rows(problem.rows),
        row_shift(std::countr_zero(std::bit_ceil<unsigned>(
            min(ceil_div(problem.columns, kHeld * kChunkSize), kMostThreads)))) {}

  [[nodiscard]] LaunchShape shape() const {
    const int threads = max(1 << row_shift, kLeastThreads);
    return grid_of(ceil_div(problem.batch * problem.rows, threads >> row_shift), threads);
  }

  RmsNormProblem problem;
  Divisor rows;
  int row_shift;  ///< log2 of the threads that share a row.
};

/// What RowPart's `Aligned` asks.
inline bool is_aligned(const RmsNormProblem& problem) {
  const auto fits = [&](const Matrix& matrix) {
    return matrix.data == nullptr ||
           (matrix.dtype == problem.x.dtype &&
            has_vector_rows(matrix.data, matrix.column, {matrix.batch, matrix.row}));
  };
  return problem.columns % kChunkSize == 0 &&
         problem.columns <= kHeld * kMostThreads * kChunkSize && fits(problem.x) &&
         fits(problem.weight) && fits(problem.residual) && fits(problem.out);
}

/// One thread's part of a row: every `threads_`-th chunk. x is of Element. If `Aligned`, so are
/// the other tensors, each chunk is one vector, and the row takes one pass.
template <class Element, bool Aligned>
class RowPart {
 public:
  using Values = float[kChunkSize];

  explicit TW_DEVICE RowPart(const NormParams& params)
      : problem_(params.problem), threads_(1 << params.row_shift) {
    const auto index = static_cast<int>((blockIdx.x * (blockDim.x >> params.row_shift)) +
                                        (threadIdx.x >> params.row_shift));
    batch_ = index / params.rows;
    row_ = index % params.rows;
    width_ = batch_ < problem_.batch ? problem_.columns : 0;  // Spare threads still join the sum.
    x_ = row_of(problem_.x);
    out_ = row_of(problem_.out);
    residual_ = row_of(problem_.residual);
    weight_ = row_of(problem_.weight);
  }

  TW_DEVICE void normalise() const {
    // Passes run from the row's end, so the first one's values are still held after the sum.
    const int pass = kHeld * threads_ * kChunkSize;
    Other values[kHeld], weights[kHeld];
    float squares = 0.0F;
    const int last = Aligned ? 0 : (problem_.columns - 1) & -pass;
    TW_NO_UNROLL for (int first = last; first >= 0; first -= pass) {
      squares += load_input(values, weights, first);
    }

    const float factor = factor_for(squares);
    TW_NO_UNROLL for (int first = 0;;) {
      TW_UNROLL for (int i = 0; i < kHeld; ++i) {
        if (count(first, i) <= 0) continue;
        Values scaled;
        scale(values[i], weights[i], factor, scaled);
        store(scaled, out_, first, i);
      }
      first += pass;
      if (Aligned || first >= width_) break;
      load(values, adds() ? residual_ : x_, first);
      load(weights, weight_, first);
    }
  }

  /// What normalise() would store, for a kernel that goes on from there. With no weight it is x.
  TW_DEVICE void hold(Values (&values)[kHeld]) const
    requires Aligned
  {
    Other inputs[kHeld], weights[kHeld];
    const float squares = load_input(inputs, weights, 0);
    if (problem_.weight.data != nullptr) {
      const float factor = factor_for(squares);
      TW_UNROLL for (int i = 0; i < kHeld; ++i) {
        scale(inputs[i], weights[i], factor, values[i]);
        inputs[i] = Other::from(values[i]);
      }
    }
    TW_UNROLL for (int i = 0; i < kHeld; ++i) inputs[i].to(values[i]);
  }

  /// Into L2, which is safe while the previous kernel may still write them.
  TW_DEVICE void prefetch_weights() const {
    const Row& weight = weight_;
    TW_UNROLL for (int i = 0; i < kHeld; ++i) {
      if (weight.data == nullptr || blockIdx.x != 0 || count(0, i) <= 0) continue;
      ptx::prefetch(static_cast<const std::byte*>(weight.data) +
                    (offset(weight, 0, i) * size_of(weight.dtype)));
    }
  }

  /// Of a value from each thread of the row. A row of several warps meets in shared memory.
  template <class Reduce>
  [[nodiscard]] TW_DEVICE float over_row(float x, Reduce reduce) const {
    __shared__ float of_warps[kMostThreads / 32];
    const auto over_lanes = [&](int lanes) {
      TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < lanes) x = reduce(x, __shfl_xor_sync(kAllLanes, x, distance));
      }
    };
    over_lanes(threads_);
    const int warps = threads_ / 32;
    if (warps <= 1) return x;
    const auto warp = static_cast<int>(threadIdx.x / 32);
    if (lane_index() == 0) of_warps[warp] = x;
    __syncthreads();
    x = of_warps[(warp & -warps) + (lane_index() & (warps - 1))];
    over_lanes(warps);
    return x;
  }

  [[nodiscard]] TW_DEVICE int batch() const { return batch_; }
  [[nodiscard]] TW_DEVICE int row() const { return row_; }

  // Of the thread's i-th chunk, in the pass that starts at column `first`.
  [[nodiscard]] TW_DEVICE int column(int first, int i) const {
    return first +
           (((i * threads_) + (static_cast<int>(threadIdx.x) & (threads_ - 1))) * kChunkSize);
  }
  [[nodiscard]] TW_DEVICE int count(int first, int i) const { return width_ - column(first, i); }

 private:
  using Other = Chunk<std::conditional_t<Aligned, Element, float>>;

  /// Found before the kernel waits for the one before it.
  struct Row {
    void* data;
    std::int64_t column;
    DType dtype;
  };

  [[nodiscard]] TW_DEVICE Row row_of(const Matrix& matrix) const {
    const int bytes = Aligned ? sizeof(Element) : size_of(matrix.dtype);
    return {static_cast<std::byte*>(matrix.data) + (matrix.offset(batch_, row_, 0) * bytes),
            Aligned ? 1 : matrix.column, matrix.dtype};
  }
  [[nodiscard]] TW_DEVICE Other& vector(const Row& row, int i) const {
    return *reinterpret_cast<Other*>(static_cast<Element*>(row.data) + column(0, i));
  }

  [[nodiscard]] TW_DEVICE bool adds() const { return problem_.residual.data != nullptr; }

  [[nodiscard]] TW_DEVICE std::int64_t offset(const Row& row, int first, int i) const {
    return column(first, i) * row.column;
  }

  /// What does not exist reads as zeros.
  template <class Stored>
  TW_DEVICE void load(Chunk<Stored> (&chunks)[kHeld], const Row& row, int first) const {
    TW_UNROLL for (int i = 0; i < kHeld; ++i) {
      if (row.data == nullptr || count(first, i) <= 0) {
        chunks[i] = {};
      } else if constexpr (Aligned) {
        chunks[i] = vector(row, i);
      } else if constexpr (std::is_same_v<Stored, float>) {
        Values values;
        load_floats(values, row, offset(row, first, i), count(first, i));
        chunks[i] = Chunk<float>::from(values);
      } else {
        chunks[i] = Chunk<Stored>::load(row, offset(row, first, i), count(first, i));
      }
    }
  }

  /// Returns the values as they were rounded.
  TW_DEVICE Other store(Values& values, const Row& row, int first, int i) const {
    if constexpr (Aligned) {
      vector(row, i) = Other::from(values);
    } else {
      if (row.dtype == DType::kFloat16) Chunk<Half>::from(values).to(values);
      if (row.dtype == DType::kBFloat16) Chunk<BFloat16>::from(values).to(values);
      store_floats(values, row, offset(row, first, i), count(first, i));
    }
    return Other::from(values);
  }

  /// x, or the residual with x added to it in place. Returns the sum of the squares.
  TW_DEVICE float load_input(Other (&inputs)[kHeld], Other (&weights)[kHeld], int first) const {
    Chunk<Element> x[kHeld];
    load(x, x_, first);
    load(inputs, residual_, first);
    load(weights, weight_, first);
    float squares = 0.0F;
    TW_UNROLL for (int i = 0; i < kHeld; ++i) {
      Values values, residuals;
      x[i].to(values);
      if (adds() && count(first, i) > 0) {
        inputs[i].to(residuals);
        TW_UNROLL for (int j = 0; j < kChunkSize; ++j) values[j] += residuals[j];
        store(values, residual_, first, i).to(values);
      }
      inputs[i] = Other::from(values);
      TW_UNROLL for (const float value : values) squares = fmaf(value, value, squares);
    }
    return squares;
  }

  [[nodiscard]] TW_DEVICE float factor_for(float squares) const {
    const float sum = over_row(squares, [](float a, float b) { return a + b; });
    return rsqrtf(quick_quotient(sum, static_cast<float>(problem_.columns)) + problem_.eps);
  }

  TW_DEVICE void scale(const Other& input, const Other& weight, float factor,
                       Values& values) const {
    Values scales;
    input.to(values);
    weight.to(scales);
    TW_UNROLL for (int j = 0; j < kChunkSize; ++j) {
      values[j] = values[j] * factor * (scales[j] + problem_.weight_offset);
    }
  }

  const RmsNormProblem& problem_;
  int threads_;
  int batch_, row_, width_;
  Row x_, out_, residual_, weight_;
};

}  // namespace tilewright::cuda::norm
