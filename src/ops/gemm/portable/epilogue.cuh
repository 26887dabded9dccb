// The portable epilogue. Accumulators go through shared memory, so that a thread then has eight
// neighbouring columns, and one short loop serves every option, type and stride.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/tile/chunk.cuh"
#include "cuda/tile/damage.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {

/// Columns are in the order of Plan::place_of().
template <class Accum, int Rows>
struct alignas(16) Results {
  Accum acc[Rows][kTileColumns + 8];  ///< The spare columns spread a fragment over the banks.
  float factors[kTileColumns], biases[kTileColumns];
};

template <class Accum, int Rows>
class Epilogue {
 public:
  TW_DEVICE Epilogue(const Plan& plan, const Tile& tile, Results<Accum, Rows>& results)
      : plan_(plan), problem_(plan.problem), tile_(tile), results_(results) {}

  /// Call it once the accumulators are in `results`. It begins with the barrier that they need.
  TW_DEVICE void run() const {
    const bool exact = problem_.is_exact();
    const auto thread = static_cast<int>(threadIdx.x);
    if (!exact && thread < plan_.tile_columns) describe_column(thread);
    __syncthreads();
    for_each_chunk([&](int r, int place) {
      if constexpr (std::is_integral_v<Accum>) {
        if (exact) return finish_exactly(r, place);
      }
      finish(r, place);
    });
  }

  /// Fills the tile's output with this 32-bit pattern, for rows that belong to no group.
  TW_DEVICE void fill(std::uint32_t bits) const {
    for_each_chunk([&](int r, int place) {
      const Matrix& out = problem_.out;
      const auto store = [&](auto chunk) {
        TW_UNROLL for (std::uint32_t& word : chunk.words) word = bits;
        chunk.store(out, offset(out, r, place), count(place));
      };
      if (size_of(out.dtype) == 1) store(Chunk<Float8E4M3>{});
      if (size_of(out.dtype) == 2) store(Chunk<Half>{});
      if (size_of(out.dtype) == 4) store(Chunk<float>{});
    });
  }

 private:
  using Values = float[kChunkSize];

  /// Calls visit(row, column), both within the tile, for the thread's chunks of the output.
  template <class Visit>
  TW_DEVICE void for_each_chunk(Visit visit) const {
    const int row_threads = plan_.out_tile_columns() / kChunkSize;
    const int thread = static_cast<int>(threadIdx.x);
    const int place = thread % row_threads * kChunkSize;
    if (count(place) <= 0) return;
    TW_NO_UNROLL for (int r = thread / row_threads; r < tile_.rows;
                      r += static_cast<int>(blockDim.x) / row_threads) {
      visit(r, place);
    }
  }

  [[nodiscard]] TW_DEVICE int count(int place) const {
    return problem_.out_columns() - tile_.column - place;
  }
  [[nodiscard]] TW_DEVICE std::int64_t offset(const Matrix& matrix, int r, int place) const {
    return matrix.offset(tile_.batch, tile_.row + r, tile_.column + place);
  }

  /// The mainloop has applied the scales that vary with K.
  [[nodiscard]] TW_DEVICE float final_scale(const OperandScale& scale, int mn) const {
    return scale.varies_with_k() ? 1.0F : scale.at(tile_.batch, mn);
  }

  [[nodiscard]] TW_DEVICE float bias(int row, int column) const {
    const Matrix& bias = problem_.bias;
    return bias.data == nullptr ? 0.0F : load_float(bias, bias.offset(tile_.batch, row, column));
  }

  TW_DEVICE void describe_column(int tile_column) const {
    const int column = plan_.column_of_b(tile_, tile_column);
    results_.factors[plan_.place_of(tile_column)] =
        problem_.alpha * final_scale(problem_.b_scale, column) *
        problem_.packing.global_scale_of(tile_.batch, column);
    results_.biases[plan_.place_of(tile_column)] = problem_.bias.row == 0 ? bias(0, column) : 0.0F;
  }

  TW_DEVICE void finish(int r, int place) const {
    const int row = tile_.row + r;
    const float row_factor = final_scale(problem_.a_scale, row);
    const float row_bias = problem_.bias.row != 0 ? bias(row, 0) : 0.0F;
    const auto linear = [&](Values& values, int first) {
      __builtin_assume(first % kChunkSize == 0);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        values[i] =
            fmaf(static_cast<float>(results_.acc[r][first + i]),
                 results_.factors[first + i] * row_factor, results_.biases[first + i] + row_bias);
      }
    };
    Values values;
    linear(values, place);
    if (problem_.c.data != nullptr) {
      Values c;
      load_floats(c, problem_.c, offset(problem_.c, r, place), count(place));
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) values[i] += problem_.beta * c[i];
    }
    if (problem_.row_weights != nullptr) {
      TW_UNROLL for (float& value : values) value *= problem_.row_weights[row];
    }
    if (problem_.gated()) {
      Values ups;
      linear(ups, place + plan_.half());
      apply_gate(problem_, values, ups);
    } else {
      activate(problem_, values);
    }
    store_floats(values, problem_.out, offset(problem_.out, r, place), count(place));
  }

  /// For an int32 output. The words of a chunk are unsigned, and so wrap.
  TW_DEVICE void finish_exactly(int r, int place) const {
    using Integers = Chunk<std::int32_t>;
    const auto load = [&](const Matrix& from) {
      return from.data == nullptr ? Integers{}
                                  : Integers::load(from, offset(from, r, place), count(place));
    };
    const Integers bias = load(problem_.bias);
    Integers total = load(problem_.c);
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      std::uint32_t& word = total.words[i];
      word += bias.words[i] + static_cast<std::uint32_t>(results_.acc[r][place + i]);
      if (problem_.activation == Activation::kRelu && static_cast<std::int32_t>(word) < 0) word = 0;
    }
    total.store(problem_.out, offset(problem_.out, r, place), count(place));
  }

  const Plan& plan_;
  const GemmProblem& problem_;
  const Tile& tile_;
  Results<Accum, Rows>& results_;
};

/// Where warps split K, the sums of each later part follow the tile's own columns. They are added
/// in a fixed order.
template <int Rows>
TW_DEVICE void add_parts(Results<float, Rows>& results, int columns) {
  if (columns == kTileColumns) return;
  __syncthreads();
  TW_NO_UNROLL for (auto i = static_cast<int>(threadIdx.x); i < Rows * columns;
                    i += static_cast<int>(blockDim.x)) {
    float* first = &results.acc[i / columns][i % columns];
    TW_NO_UNROLL for (int part = columns; part < kTileColumns; part += columns) {
      first[0] += first[part];
    }
  }
}

/// All that a CTA does. mainloop(tile) says whether it has left the tile's sums in `results`, which
/// under split-K only one CTA does.
template <class Accum, int Rows, class Mainloop>
TW_DEVICE void compute_tile(const Plan& plan, Results<Accum, Rows>& results, Mainloop mainloop) {
  const GemmProblem& problem = plan.problem;
  const Damage damage = problem.checks_offsets() ? cta_find_damage(problem.groups()) : Damage{};
  const Tile tile = plan.tile(plan.first_cta + blockIdx.x, damage);
  if (tile.rows == 0) return;
  const Epilogue epilogue(plan, tile, results);
  if (damage.touches(tile.batch)) return epilogue.fill(nan_bits(size_of(problem.out.dtype)));
  if (tile.batch == problem.batch) return epilogue.fill(0);
  if (mainloop(tile)) epilogue.run();
}

}  // namespace tilewright::cuda::portable_gemm
