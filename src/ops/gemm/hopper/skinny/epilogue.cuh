// The epilogue, wholly in registers. The next kernel waits for its every instruction, so all that
// can be fetched or worked out before the mainloop is.
//
// A warp has two runs of eight columns of b. Eight rows of a run are one 8x8 matrix, which is
// transposed for the store.
#pragma once

#include <cstdint>

#include "cuda/ptx/transpose.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/skinny/reduction.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Element, Config C>
class Epilogue {
 public:
  template <class Policy>
  TW_DEVICE Epilogue(const Params& params, const Tile& tile, const Policy& policy, int warp)
      : params_(params), problem_(params.problem), tile_(tile), reduction_(params, warp) {
    const int column = tile.column_of(params, warp);
    columns_ = reduction_.owns() ? problem_.out_columns() - column : 0;
    out_ = pair_of(problem_.out, column);
    weight_ = policy.output_weight();
    if (problem_.c.data != nullptr) {
      for_each_pair</*Runs=*/2>(problem_.c, pair_of(problem_.c, column),
                                [&](std::uint32_t pair, int i) { c_[i] = pair; });
    }
    if (problem_.bias.data != nullptr) load_bias(policy, warp);
    if constexpr (C.narrow) load_column_scales(policy.matrix_of_b(0), warp);
  }

  TW_DEVICE void run(Sums<C.rows>& sums) const {
    reduction_.run(sums);
    if (columns_ <= 0) return;
    float factors[kPerRun];
    TW_UNROLL for (float& factor : factors) factor = problem_.alpha;
    if (problem_.norm.exists()) {
      reduction_.squares_of(factors);
      TW_UNROLL for (float& factor : factors) {
        factor = problem_.alpha * rsqrtf(fmaf(factor, params_.inverse_k, problem_.norm.eps));
      }
    }
    sums.products.for_each([&](float& value, int run, int i) {
      value = fmaf(C.narrow ? value * column_scales_[run] : value, factors[i], bias_[run]);
    });
    if (C.narrow && problem_.row_weights != nullptr) [[unlikely]] {
      sums.products.for_each([&](float& value, int /*run*/, int i) {
        const int row = min(fragment_column(lane_index(), i), tile_.rows - 1);
        value *= problem_.row_weights[tile_.first_row + row];
      });
    }
    problem_.gated() ? finish_gated(sums.products) : finish(sums.products.values);
  }

 private:
  static constexpr int kPerRun = Accumulator<C.rows>::kPerRow;  ///< A thread's values.

  /// This thread's pair of a transposed matrix, at the first rows.
  [[nodiscard]] TW_DEVICE std::uint32_t* pair_of(const Matrix& matrix, int column) const {
    Element* row = static_cast<Element*>(matrix.data) +
                   matrix.offset(tile_.batch, tile_.first_row + (lane_index() / 4), 0);
    return reinterpret_cast<std::uint32_t*>(row + column) + (lane_index() % 4);
  }

  /// Calls visit(pair, index of its 8x8 matrix) wherever the thread's pair exists.
  template <int Runs, class Visit>
  TW_DEVICE void for_each_pair(const Matrix& matrix, std::uint32_t* first, Visit visit) const {
    TW_UNROLL for (int eighth = 0; eighth < C.rows / 8; ++eighth, first += 4 * matrix.row) {
      TW_UNROLL for (int run = 0; run < Runs; ++run) {
        if (8 * run < columns_ && (8 * eighth) + (lane_index() / 4) < tile_.rows) {
          visit(first[4 * run], (Runs * eighth) + run);
        }
      }
    }
  }

  /// The four lanes that share a column share out its segments.
  template <class Policy>
  TW_DEVICE void load_bias(const Policy& policy, int warp) {
    const int columns[2] = {tile_.column_of_b(params_, warp, 0),
                            tile_.column_of_b(params_, warp, 1)};
    TW_NO_UNROLL for (int segment = lane_index() % 4; segment < tile_.segments; segment += 4) {
      const Element* bias = static_cast<const Element*>(problem_.bias.data) +
                            (policy.matrix_of_b(segment) * problem_.bias.batch);
      TW_UNROLL for (int run = 0; run < 2; ++run) {
        bias_[run] += policy.bias_weight(segment) * static_cast<float>(bias[columns[run]]);
      }
    }
    TW_UNROLL for (float& bias : bias_) bias = sum_across_row(bias);
  }

  /// Those that do not vary with K. Then a tile has only one segment.
  TW_DEVICE void load_column_scales(int matrix, int warp) {
    const OperandScale& scale = problem_.b_scale;
    TW_UNROLL for (int run = 0; run < 2; ++run) {
      const int column = tile_.column_of_b(params_, warp, run);
      column_scales_[run] = problem_.packing.global_scale_of(matrix, column) *
                            (scale.varies_with_k() ? 1.0F : scale.at(matrix, column));
    }
  }

  TW_DEVICE void finish(float (&values)[2 * kPerRun]) const {
    if (problem_.c.data != nullptr) {
      TW_UNROLL for (int i = 0; i < kPerRun; ++i) {
        const std::uint32_t pair = ptx::transpose(c_[i]);
        const auto& terms = reinterpret_cast<const Element(&)[2]>(pair);
        TW_UNROLL for (int j = 0; j < 2; ++j) {
          values[(2 * i) + j] += problem_.beta * static_cast<float>(terms[j]);
        }
      }
    }
    if (problem_.activation != Activation::kNone) [[unlikely]] {
      activate(problem_, values);
    }
    store(values);
  }

  TW_DEVICE void finish_gated(const Accumulator<C.rows>& products) const {
    float gates[kPerRun], ups[kPerRun];
    TW_UNROLL for (int i = 0; i < kPerRun; ++i) {
      gates[i] = products.at(0, i);
      ups[i] = products.at(1, i);
    }
    apply_gate(problem_, gates, ups);
    TW_UNROLL for (float& value : gates) value *= weight_;
    store(gates);
  }

  template <int Count>
  TW_DEVICE void store(const float (&values)[Count]) const {
    std::uint32_t pairs[Count / 2];
    TW_UNROLL for (int i = 0; i < Count / 2; ++i) {
      pairs[i] = ptx::transpose(pack<Element>(values[2 * i], values[(2 * i) + 1]));
    }
    for_each_pair<Count / kPerRun>(problem_.out, out_,
                                   [&](std::uint32_t& pair, int i) { pair = pairs[i]; });
  }

  const Params& params_;
  const GemmProblem& problem_;
  const Tile& tile_;
  Reduction<C> reduction_;
  int columns_;  ///< Of the output, from the warp's first on. 0 if another split stores them.
  std::uint32_t* out_;
  float weight_;  ///< Of a gated output.
  std::uint32_t c_[kPerRun] = {};
  float bias_[2] = {}, column_scales_[2] = {};
};

}  // namespace tilewright::cuda::skinny_gemm
