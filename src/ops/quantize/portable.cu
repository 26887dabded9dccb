// Rounds to fp8. Scale blocks of 1 x 32 and 1 x 128 fit in registers, and take one pass. So does a
// whole row, and then its norm comes free. Any others take three: the scales are reset, raised to
// their maxima by atomics, and divided by.
#include <cfloat>
#include <cstdint>
#include <memory>

#include "core/divisor.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/quantize/block_scale.cuh"
#include "ops/quantize/op.h"
#include "ops/rms_norm/row_part.cuh"
#include "ops/rms_norm/with_pass.h"

namespace tilewright::cuda {
namespace {

TW_DEVICE void store_float8(const float (&values)[kChunkSize], const Matrix& out,
                            std::int64_t offset, int count) {
  if (out.dtype == DType::kFloat8E4M3) {
    Chunk<Float8E4M3>::from(values).store(out, offset, count);
  } else {
    Chunk<Float8E5M2>::from(values).store(out, offset, count);
  }
}

struct OnePassParams {
  QuantizeProblem problem;
  RowWalk walk;
};

__global__ void __launch_bounds__(RowWalk::kThreads)
    one_pass_kernel(const __grid_constant__ OnePassParams params) {
  const QuantizeProblem& problem = params.problem;
  const int width = problem.block_columns;
  pdl_prologue();
  params.walk.for_each_row([&](std::int64_t index) {
    const std::int64_t batch = problem.batch == 1 ? 0 : index / problem.rows;
    const std::int64_t row = index - (batch * problem.rows);
    params.walk.for_each_chunk(round_up(problem.columns, kScaleBlock), [&](std::int64_t column) {
      const auto count = static_cast<int>(problem.columns - column);
      float values[kChunkSize];
      load_floats(values, problem.x, problem.x.offset(batch, row, column), count);
      const float scale = find_block_scale(values, problem.out.dtype, width);
      divide(values, scale);
      store_float8(values, problem.out, problem.out.offset(batch, row, column), count);
      if (starts_block(column, problem.columns, width)) {
        block_scale_at(problem.scale, batch, row, column, width) = scale;
      }
    });
  });
}

struct HeldRowParams {
  QuantizeProblem problem;
  norm::NormParams rows;
};

template <class Element>
__global__ void __launch_bounds__(norm::kMostThreads)
    held_row_kernel(const __grid_constant__ HeldRowParams params) {
  const QuantizeProblem& problem = params.problem;
  const norm::RowPart<Element, /*Aligned=*/true> part(params.rows);
  part.prefetch_weights();
  pdl_prologue();
  float values[norm::kHeld][kChunkSize];
  part.hold(values);

  const int width = problem.block_columns;
  const bool is_one_block = width >= problem.columns;
  float scale = 0.0F;
  if (is_one_block) {
    float largest = 0.0F;
    TW_UNROLL for (const auto& chunk : values) largest = fmaxf(largest, largest_finite(chunk));
    scale = scale_for(part.over_row(largest, [](float a, float b) { return fmaxf(a, b); }),
                      problem.out.dtype);
  }
  TW_UNROLL for (int i = 0; i < norm::kHeld; ++i) {
    if (!is_one_block) scale = find_block_scale(values[i], problem.out.dtype, width);
    if (part.count(0, i) <= 0) continue;
    const int column = part.column(0, i);
    divide(values[i], scale);
    store_float8(values[i], problem.out, problem.out.offset(part.batch(), part.row(), column),
                 kChunkSize);
    if (is_one_block ? column == 0 : starts_block(column, problem.columns, width)) {
      block_scale_at(problem.scale, part.batch(), part.row(), column, width) = scale;
    }
  }
}

/// A CTA takes a square of 128 x 128. Along each side, that lies within one scale block, or holds
/// whole scale blocks of 1 or 32 values.
struct SquareParams {
  static constexpr int kThreads = 256;
  static constexpr int kPassRows = kThreads / kScaleBlockThreads;

  QuantizeProblem problem;
  Divisor block_rows, block_columns;

  [[nodiscard]] TW_HOST_DEVICE unsigned down() const { return ceil_div(problem.rows, kScaleBlock); }
  [[nodiscard]] TW_HOST_DEVICE unsigned across() const {
    return ceil_div(problem.columns, kScaleBlock);
  }
};

/// A thread's part of a square: one chunk of every 16th row.
class SquarePart {
 public:
  explicit TW_DEVICE SquarePart(const SquareParams& params)
      : params_(params),
        problem_(params.problem),
        batch_(blockIdx.x / params.across() / params.down()),
        first_row_(static_cast<int>((blockIdx.x / params.across() % params.down() * kScaleBlock) +
                                    (threadIdx.x / kScaleBlockThreads))),
        end_row_(min(round_up(first_row_ + 1, kScaleBlock), problem_.rows)),
        column_(static_cast<int>((blockIdx.x % params.across() * kScaleBlock) +
                                 (threadIdx.x % kScaleBlockThreads * kChunkSize))) {}

  TW_DEVICE void reset_scales() const {
    for_each_row([&](int row) {
      if (row % params_.block_rows != 0) return;
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        if (i < count() && (column_ + i) % params_.block_columns == 0) scale(row, i) = FLT_MIN;
      }
    });
  }

  TW_DEVICE void raise_scales() const {
    const int width = problem_.block_columns == kSmallScaleBlock ? kSmallScaleBlock : kScaleBlock;
    float largest[kChunkSize] = {};
    bool same_block = false;  // As the thread's row before.
    for_each_row([&](int row) {
      float values[kChunkSize];
      load(row, values);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        largest[i] = fmaxf(same_block ? largest[i] : 0, finite_magnitude(values[i]));
      }
      const int next = row + SquareParams::kPassRows;
      same_block = next < end_row_ && next / params_.block_rows == row / params_.block_rows;
      if (same_block) return;
      if (problem_.block_columns > 1) {
        const float wanted = find_block_scale(largest, problem_.out.dtype, width);
        if (starts_block(column_, problem_.columns, width)) raise(scale(row, 0), wanted);
        return;
      }
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        if (i < count()) raise(scale(row, i), scale_for(largest[i], problem_.out.dtype));
      }
    });
  }

  TW_DEVICE void round() const {
    if (count() <= 0) return;
    for_each_row([&](int row) {
      float values[kChunkSize];
      load(row, values);
      float divisor = scale(row, 0);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        if (problem_.block_columns == 1 && i < count()) divisor = scale(row, i);
        values[i] /= divisor;
      }
      store_float8(values, problem_.out, problem_.out.offset(batch_, row, column_), count());
    });
  }

 private:
  /// Positive floats are ordered as their bits are. A stale read only costs a needless atomic.
  static TW_DEVICE void raise(float& scale, float wanted) {
    if (wanted > scale) atomicMax(reinterpret_cast<int*>(&scale), __float_as_int(wanted));
  }

  template <class Visit>
  TW_DEVICE void for_each_row(Visit visit) const {
    TW_NO_UNROLL for (int row = first_row_; row < end_row_; row += SquareParams::kPassRows) {
      visit(row);
    }
  }

  [[nodiscard]] TW_DEVICE int count() const { return problem_.columns - column_; }

  TW_DEVICE void load(int row, float (&values)[kChunkSize]) const {
    load_floats(values, problem_.x, problem_.x.offset(batch_, row, column_), count());
  }

  /// Of the i-th value in the thread's chunk.
  [[nodiscard]] TW_DEVICE float& scale(int row, int i) const {
    return static_cast<float*>(problem_.scale.data)[problem_.scale.offset(
        batch_, row / params_.block_rows, (column_ + i) / params_.block_columns)];
  }

  const SquareParams& params_;
  const QuantizeProblem& problem_;
  unsigned batch_;
  int first_row_, end_row_, column_;
};

enum class Pass : std::uint8_t { kReset, kRaise, kRound };

template <Pass kPass>
__global__ void __launch_bounds__(SquareParams::kThreads)
    squares_kernel(const __grid_constant__ SquareParams params) {
  const SquarePart part(params);
  pdl_prologue();
  if constexpr (kPass == Pass::kReset) part.reset_scales();
  if constexpr (kPass == Pass::kRaise) part.raise_scales();
  if constexpr (kPass == Pass::kRound) part.round();
}

bool takes_one_pass(const QuantizeProblem& problem) {
  return problem.block_rows == 1 &&
         (problem.block_columns == kScaleBlock || problem.block_columns == kSmallScaleBlock);
}

/// It has no output, as the rows stay in registers.
RmsNormProblem norm_of(const QuantizeProblem& problem) {
  return {.batch = problem.batch,
          .rows = problem.rows,
          .columns = problem.columns,
          .x = problem.x,
          .weight = problem.norm.weight,
          .eps = problem.norm.eps,
          .weight_offset = problem.norm.weight_offset};
}

bool holds_rows(const QuantizeProblem& problem) {
  // A row of over 128 values has the half warp that finds a block's scale.
  const bool wants_to =
      problem.block_columns >= problem.columns
          ? problem.block_rows == 1
          : problem.norm.exists() && takes_one_pass(problem) && problem.columns > kScaleBlock;
  return wants_to && std::int64_t{problem.batch} * problem.rows <= kMaxLength &&
         norm::is_aligned(norm_of(problem));
}

class QuantizeOperator final : public RowOperator<QuantizeProblem> {
 public:
  QuantizeOperator()
      : RowOperator({.name = "portable.quantize",
                     .backend = Backend::kPortable,
                     .features = kSmallScaleBlocks}) {}

  [[nodiscard]] double cost(const QuantizeProblem& problem,
                            const Target& /*target*/) const override {
    const int reads = holds_rows(problem) || takes_one_pass(problem) ? 1 : 2;
    return microseconds_to_move(static_cast<double>(problem.batch) * problem.rows *
                                problem.columns * ((reads * size_of(problem.x.dtype)) + 1));
  }

  void run(const QuantizeProblem& problem, const Launch& launch) const override {
    if (holds_rows(problem)) {
      auto* kernel = held_row_kernel<float>;
      if (problem.x.dtype == DType::kFloat16) kernel = held_row_kernel<Half>;
      if (problem.x.dtype == DType::kBFloat16) kernel = held_row_kernel<BFloat16>;
      const norm::NormParams rows(norm_of(problem));
      launch_with_pdl(kernel, rows.shape(), launch, {.problem = problem, .rows = rows});
      return;
    }
    const std::int64_t batch = problem.batch;
    if (takes_one_pass(problem)) {
      const RowWalk walk(batch * problem.rows, round_up(problem.columns, kScaleBlock));
      launch_with_pdl(one_pass_kernel, walk.shape(), launch, {.problem = problem, .walk = walk});
      return;
    }
    const SquareParams params{.problem = problem,
                              .block_rows = Divisor(problem.block_rows),
                              .block_columns = Divisor(problem.block_columns)};
    const auto shape = grid_of(batch * params.down() * params.across(), SquareParams::kThreads);
    launch_with_pdl(squares_kernel<Pass::kReset>, shape, launch, params);
    launch_with_pdl(squares_kernel<Pass::kRaise>, shape, launch, params);
    launch_with_pdl(squares_kernel<Pass::kRound>, shape, launch, params);
  }
};

}  // namespace

void add_portable_operators(OperatorList<QuantizeProblem>& list) {
  const auto add = [](OperatorList<QuantizeProblem>& plain) {
    plain.push_back(std::make_unique<QuantizeOperator>());
  };
  WithNormPass<NormThenRounding>::add_to(list, add, holds_rows);
}

}  // namespace tilewright::cuda
