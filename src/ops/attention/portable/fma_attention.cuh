// Attention in fp32. Tensor cores would round the inputs, so this kernel uses plain FMA, accurate
// exponentials and the textbook running maximum. Both GEMMs go through squares of 64 x 64 in
// shared memory, which lets one kernel take any width. A thread computes 4 x 4 of each square.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/tile/chunk.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/portable/config.h"
#include "ops/attention/portable/plan.h"

namespace tilewright::cuda::portable {

class FmaAttention {
 public:
  static constexpr int kSide = 64;
  static constexpr int kThreads = 256;
  static constexpr int kCtasPerSm = 1;

  /// Four spare columns put the same column of eight rows in different banks.
  using Square = float[kSide][kSide + 4];

  struct alignas(16) Shared {
    Square left, right;  ///< Q and K, then P and V.
    Tile tile;
  };

  TW_DEVICE FmaAttention(const Plan& plan, Shared& shared)
      : plan_(plan), problem_(plan.problem), tile_(shared.tile), shared_(shared) {}

  TW_DEVICE void attend() {
    const Range needed = plan_.needed_keys(tile_);
    if (needed.size() == 0) return;
    for (int key = needed.begin / kSide * kSide; key < needed.end; key += kSide) {
      const auto key_starts = [&](const Strided& tensor) {
        return [&, key](int row) {
          return plan_.key_place(tile_, needed, key + row).start(tensor, tile_.kv_head);
        };
      };

      Patch scores{};
      for (int column = 0; column < problem_.dim; column += kSide) {
        __syncthreads();
        fill(shared_.left, problem_.q, column, problem_.dim,
             [&](int row) { return plan_.query_start(problem_.q, tile_, row); });
        fill(shared_.right, problem_.k, column, problem_.dim, key_starts(problem_.k));
        __syncthreads();
        add_gemm</*Transposed=*/true>(scores);
      }

      __syncthreads();
      for_each_place([&](int i, int j) { own_score(i, j) = scores[i][j]; });
      make_logits(key);
      TW_UNROLL for (int i = 0; i < kPatch; ++i) softmax_row(i);

      TW_UNROLL for (int square = 0; square < kSquares; ++square) {
        if (value_column(square) >= problem_.value_dim) break;
        if (square > 0) __syncthreads();
        fill(shared_.right, problem_.v, value_column(square), problem_.value_dim,
             key_starts(problem_.v));
        __syncthreads();
        add_gemm</*Transposed=*/false>(output_[square]);
      }
    }
  }

  TW_DEVICE void store() {
    float factors[kPatch];
    TW_UNROLL for (int i = 0; i < kPatch; ++i) factors[i] = finish_row(i);

    const Strided& out = problem_.out;
    TW_NO_UNROLL for (int square = 0; square < kSquares; ++square) {
      if (value_column(square) >= problem_.value_dim) break;
      __syncthreads();
      for_each_place([&](int i, int j) {
        shared_.left[own_row(i)][own_column(j)] = output_[0][i][j] * factors[i];
        // Registers cannot be indexed, so the later squares move up.
        TW_UNROLL for (int s = 1; s < kSquares; ++s) output_[s - 1][i][j] = output_[s][i][j];
      });
      __syncthreads();
      for_each_chunk([&](int row, int column) {
        const RowStart start = plan_.query_start(out, tile_, row);
        const int first = value_column(square) + column;
        float values[kChunkSize];
        chunk_at(shared_.left, row, column).to(values);
        store_quantised<float>(values, out, start.offset + (first * out.column),
                               start.exists ? problem_.value_dim - first : 0);
      });
    }
  }

 private:
  static constexpr int kPatch = 4;
  static constexpr int kRun = 16;
  static constexpr int kRowLanes = kSide / kPatch;  ///< The lanes that share a row.
  static constexpr int kSquares = kWidestSlice / kSide;
  using Patch = float[kPatch][kPatch];

  static TW_DEVICE int row_lane() { return static_cast<int>(threadIdx.x % kRowLanes); }
  static TW_DEVICE int own_row(int i) {
    return (static_cast<int>(threadIdx.x / kRowLanes) * kPatch) + i;
  }
  static TW_DEVICE int own_column(int j) { return (row_lane() * kPatch) + j; }
  /// Interleaved, so that neighbouring lanes read neighbouring rows of K.
  static TW_DEVICE int own_key(int j) { return row_lane() + (j * kRowLanes); }

  [[nodiscard]] TW_DEVICE int value_column(int square) const {
    return tile_.first_column + (square * kSide);
  }

  static TW_DEVICE Chunk<float>& chunk_at(Square& square, int row, int column) {
    return reinterpret_cast<Chunk<float>&>(square[row][column]);
  }

  /// Calls visit(row, first column) for the thread's part of a square's chunks.
  template <class Visit>
  static TW_DEVICE void for_each_chunk(Visit visit) {
    TW_NO_UNROLL for (int i = static_cast<int>(threadIdx.x) * kChunkSize; i < kSide * kSide;
                      i += kThreads * kChunkSize) {
      visit(i / kSide, i % kSide);
    }
  }

  template <class StartOf>
  static TW_DEVICE void fill(Square& square, const Strided& tensor, int first_column, int width,
                             StartOf start_of) {
    for_each_chunk([&](int row, int column) {
      const RowStart start = start_of(row);
      const int first = first_column + column;
      chunk_at(square, row, column) = Chunk<float>::load(
          tensor, start.offset + (first * tensor.column), start.exists ? width - first : 0);
    });
  }

  /// Adds left x right, or left x the transpose of right. Summing short runs apart keeps the
  /// rounding error of a long row small.
  template <bool Transposed>
  TW_DEVICE void add_gemm(Patch& total) const {
    if (own_row(0) >= tile_.rows) return;
    TW_NO_UNROLL for (int first = 0; first < kSide; first += kRun)
        add_run<Transposed>(first, total);
  }

  template <bool Transposed>
  TW_DEVICE void add_run(int first, Patch& total) const {
    Patch sum{};
    TW_NO_UNROLL for (int inner = first; inner < first + kRun; inner += kPatch) {
      Patch left;
      Patch right;
      TW_UNROLL for (int i = 0; i < kPatch; ++i) {
        read_four(left[i], shared_.left[own_row(i)][inner]);
        read_four(right[i], Transposed ? shared_.right[own_key(i)][inner]
                                       : shared_.right[inner + i][own_column(0)]);
      }
      TW_UNROLL for (int step = 0; step < kPatch; ++step) {
        for_each_place([&](int i, int j) {
          sum[i][j] = fmaf(left[i][step], Transposed ? right[j][step] : right[step][j], sum[i][j]);
        });
      }
    }
    for_each_place([&](int i, int j) { total[i][j] += sum[i][j]; });
  }

  template <class Visit>
  static TW_DEVICE void for_each_place(Visit visit) {
    TW_UNROLL for (int i = 0; i < kPatch * kPatch; ++i) visit(i / kPatch, i % kPatch);
  }

  static TW_DEVICE void read_four(float (&to)[kPatch], const float& first) {
    const float4 four = reinterpret_cast<const float4&>(first);
    to[0] = four.x;
    to[1] = four.y;
    to[2] = four.z;
    to[3] = four.w;
  }

  template <class Combine>
  static TW_DEVICE float across_row(float x, Combine combine) {
    TW_UNROLL for (int lanes = 1; lanes < kRowLanes; lanes *= 2) {
      x = combine(x, __shfl_xor_sync(kAllLanes, x, lanes));
    }
    return x;
  }

  [[nodiscard]] TW_DEVICE float logit(float score, int index, int key) const {
    const Range visible = plan_.visible_keys(tile_, index);
    if (key < visible.begin || key >= visible.end) return -INFINITY;
    const auto [head, query] = plan_.row(tile_, index);

    float x = score * logit_scale_;
    if (problem_.softcap != 0.0F) x = problem_.softcap * tanhf(x / problem_.softcap);
    if (const Strided& slopes = problem_.alibi_slopes; slopes.data != nullptr) {
      const auto distance = static_cast<float>(tile_.span.position(query) - key);
      x -= load_float(slopes, slopes.offset(tile_.request, head)) * fabsf(distance);
    }
    const bool has_tree = problem_.tree_mask.data != nullptr;
    const Strided& mask = has_tree ? problem_.tree_mask : problem_.mask;
    const int column = has_tree ? tile_.span.tree_column(key) : key;
    if (mask.data == nullptr || column < 0) return x;
    const std::int64_t offset =
        mask.offset(tile_.request, head, tile_.span.q_start + query, column);
    if (mask.dtype != DType::kBool) return x + load_float(mask, offset);
    return static_cast<const std::uint8_t*>(mask.data)[offset] != 0 ? x : -INFINITY;
  }

  /// The weight of a logit under a maximum that may be -inf too.
  static TW_DEVICE float weight(float logit, float maximum) {
    return logit == -INFINITY ? 0.0F : expf(logit - maximum);
  }

  TW_DEVICE float& own_score(int i, int j) { return shared_.left[own_row(i)][own_key(j)]; }

  /// In shared memory, so that the code for every option exists once and not for each register.
  TW_DEVICE void make_logits(int first_key) {
    TW_NO_UNROLL for (int i = 0; i < kPatch; ++i) {
      TW_NO_UNROLL for (int j = 0; j < kPatch; ++j) {
        own_score(i, j) = logit(own_score(i, j), own_row(i), first_key + own_key(j));
      }
    }
  }

  /// Turns the thread's i-th row of logits into probabilities.
  TW_DEVICE void softmax_row(int i) {
    float maximum = maximum_[i];
    TW_UNROLL for (int j = 0; j < kPatch; ++j) maximum = fmaxf(maximum, own_score(i, j));
    maximum = across_row(maximum, [](float a, float b) { return fmaxf(a, b); });

    const float factor = weight(maximum_[i], maximum);
    float sum = 0.0F;
    TW_UNROLL for (int j = 0; j < kPatch; ++j) {
      own_score(i, j) = weight(own_score(i, j), maximum);
      sum += own_score(i, j);
      TW_UNROLL for (auto& patch : output_) patch[i][j] *= factor;
    }
    sum_[i] = fmaf(sum_[i], factor, sum);
    maximum_[i] = maximum;
  }

  /// Writes the row's LSE, and returns what turns its sums into the stored output.
  [[nodiscard]] TW_DEVICE float finish_row(int i) const {
    const Strided& sinks = problem_.sinks;
    const float sink = sinks.data != nullptr && !tile_.is_padding()
                           ? load_float(sinks, sinks.offset(0, plan_.row(tile_, own_row(i)).head))
                           : -INFINITY;
    const float maximum = fmaxf(maximum_[i], sink);
    const float factor = weight(maximum_[i], maximum);
    const float keys = across_row(sum_[i], [](float a, float b) { return a + b; });
    const float sum = fmaf(keys, factor, weight(sink, maximum));
    if (row_lane() == 0) plan_.store_lse(tile_, own_row(i), maximum + logf(sum));
    return (sum == 0.0F ? 0.0F : factor / sum) * plan_.output_scale(tile_);
  }

  const Plan& plan_;
  const AttentionProblem& problem_;
  Tile& tile_;
  Shared& shared_;
  float logit_scale_ = plan_.logit_scale(tile_);
  float maximum_[kPatch] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  float sum_[kPatch]{};  ///< Of this thread's keys.
  Patch output_[kSquares]{};
};

}  // namespace tilewright::cuda::portable
