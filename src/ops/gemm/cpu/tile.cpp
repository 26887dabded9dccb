#include "ops/gemm/cpu/tile.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "cpu/rows.h"
#include "ops/gemm/cpu/epilogue.h"
#include "ops/gemm/cpu/packed.h"

namespace tilewright::cpu {
namespace {

/// An odd number of cache lines, so that a column's elements fall into different sets.
int padded(int floats) { return round_up(floats, 2 * kMaxLanes) + kMaxLanes; }

/// The k-block of a tile with this many rows, or all of K if that is less.
int depth_of(const GemmProblem& problem, const Tiling& tiling, int rows) {
  if (!problem.packed()) return min(tiling.k, problem.k);
  // Memory is fast only in long runs, but a's rows must stay in the L1 cache.
  const int depth = tiling.k * (kFewPackedRows / clamp(rows, 1, kFewPackedRows));
  return min(depth, round_up(problem.k, PackedReader::kStep));
}

/// How a thread's scratch memory is divided for a tile with this many rows, in floats.
struct Layout {
  int depth, k_stride, column_stride;
  std::size_t a, b, acc, totals, packed;

  Layout(const GemmProblem& problem, const Tiling& tiling, int rows)
      : depth(depth_of(problem, tiling, rows)),
        k_stride(padded(depth)),
        column_stride(padded(min(tiling.columns, problem.columns) + kMaxLanes)),
        a(static_cast<std::size_t>(rows) * k_stride),
        b(b_is_k_major(problem) ? kDotColumns * k_stride : min(kPanelK, problem.k) * column_stride),
        acc(static_cast<std::size_t>(rows) * column_stride),
        totals(problem.a.dtype == DType::kInt8 ? acc : 0),
        packed(problem.packed() ? PackedReader::scratch_floats(problem, depth) : 0) {}

  [[nodiscard]] std::size_t size() const { return a + b + acc + totals + packed; }
};

class Worker {
 public:
  Worker(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
         const GemmTile& tile, float* scratch)
      : problem_(problem),
        kernels_(kernels),
        tile_(tile),
        layout_(problem, tiling, tile.rows.size()),
        a_(scratch),
        b_(a_ + layout_.a),
        acc_(b_ + layout_.b),
        totals_(reinterpret_cast<std::uint32_t*>(acc_ + layout_.acc)) {}

  void run() const {
    const std::array spans = spans_of(problem_, tile_.columns);
    const std::size_t size = static_cast<std::size_t>(tile_.rows.size()) * layout_.column_stride;
    const bool exact = layout_.totals > 0;
    std::fill_n(acc_, size, 0.0F);
    if (exact) std::fill_n(totals_, size, 0);

    for (int k = 0; k < problem_.k; k += layout_.depth) {
      const Range k_block{.begin = k, .end = min(problem_.k, k + layout_.depth)};
      if (problem_.packed()) {
        add_packed_dots(k_block, spans);
        continue;
      }
      const Slice a = convert_a(k_block);
      for (const ColumnSpan& span : spans) {
        if (span.columns.size() == 0) continue;
        if (b_is_k_major(problem_)) {
          add_dots(a, k_block, span);
        } else {
          add_outer_products(a, k_block, span);
        }
      }
      if (exact) move_to_totals(size);
    }
    finish(problem_, kernels_, tile_,
           {.values = acc_, .totals = exact ? totals_ : nullptr, .stride = layout_.column_stride});
  }

 private:
  [[nodiscard]] Row run_of(const Matrix& matrix, int row, Range columns) const {
    return row_of(matrix, matrix.offset(tile_.batch, row, columns.begin), columns.size());
  }

  /// Whole vectors need no copy, if they will be read only a few times.
  [[nodiscard]] bool usable_in_place(const Row& run, DType dtype) const {
    return run.dtype == dtype && run.stride == 1 && run.count % kMaxLanes == 0 &&
           tile_.rows.size() <= kFewRows;
  }

  void convert(const Row& run, float* to) const {
    kernels_.read(run, to);
    std::fill(to + run.count, to + round_up(run.count, kMaxLanes), 0.0F);
  }

  /// Scales that do not vary with K wait for the epilogue.
  void apply_block_scales(const OperandScale& scale, int side, int mn, Range k_block,
                          float* values) const {
    if (!scale.varies_with_k()) return;
    int block = k_block.begin / side;
    for (int k = 0; k < k_block.size(); k += side, ++block) {
      scale_by(scale.at(tile_.batch, mn, block), values + k, min(side, k_block.size() - k));
    }
  }

  [[nodiscard]] Slice convert_a(Range k_block) const {
    const Matrix& a = problem_.a;
    const Range rows = tile_.rows;
    const std::ptrdiff_t stride = layout_.k_stride;
    const bool by_columns = a.row == 1 && a.column > 1 && rows.size() > kFewRows;
    if (by_columns) {
      std::array<float, kMaxGemmTileRows> column;
      for (int k = 0; k < round_up(k_block.size(), kMaxLanes); ++k) {
        if (k < k_block.size())
          kernels_.read(run_of(transposed(a), k_block.begin + k, rows), column.data());
        if (k == k_block.size()) column.fill(0.0F);
        for (int row = 0; row < rows.size(); ++row) a_[(row * stride) + k] = column[row];
      }
    }
    for (int row = rows.begin; row < rows.end; ++row) {
      float* values = a_ + ((row - rows.begin) * stride);
      if (!by_columns) convert(run_of(a, row, k_block), values);
      apply_block_scales(problem_.a_scale, problem_.a_block, row, k_block, values);
    }
    return {.data = a_, .stride = stride, .rows = rows.size(), .columns = k_block.size()};
  }

  /// A few columns of b at a time stay in the L1 cache while all of a passes.
  void add_dots(const Slice& a, Range k_block, const ColumnSpan& span) const {
    const Matrix b = transposed(problem_.b);
    const auto [first, end] = span.columns;
    float* acc = acc_ + span.place;
    const Row run = run_of(b, first, k_block);
    if (usable_in_place(run, DType::kFloat32) || usable_in_place(run, DType::kBFloat16)) {
      kernels_.stream_dots(
          a, {.data = run.data, .stride = b.row, .rows = end - first, .columns = run.count},
          run.dtype, acc, layout_.column_stride);
      return;
    }
    for (int column = first; column < end; column += kDotColumns) {
      const Slice slice{.data = b_,
                        .stride = layout_.k_stride,
                        .rows = min(kDotColumns, end - column),
                        .columns = k_block.size()};
      for (int i = 0; i < slice.rows; ++i) {
        if (column + i + kDotColumns < end) prefetch(run_of(b, column + i + kDotColumns, k_block));
        convert(run_of(b, column + i, k_block), b_ + (i * slice.stride));
        apply_block_scales(problem_.b_scale, problem_.b_block, column + i, k_block,
                           b_ + (i * slice.stride));
      }
      kernels_.add_dots(a, slice, acc + (column - first), layout_.column_stride);
    }
  }

  void add_packed_dots(Range k_block, const std::array<ColumnSpan, 2>& spans) const {
    const PackedReader reader(problem_, kernels_, tile_.batch, k_block, acc_ + layout_.acc);
    const Slice a = reader.convert_a(tile_.rows, a_, layout_.k_stride);
    for (const ColumnSpan& span : spans)
      reader.add_dots(a, span.columns, b_, acc_ + span.place, layout_.column_stride);
  }

  void add_outer_products(Slice a, Range k_block, const ColumnSpan& span) const {
    // With few rows, b's slice is used at once, and so should fit the L1 cache.
    constexpr int kThin = 8;
    const int step = a.rows <= kFewRows ? kThin : kPanelK;
    const Matrix& b = problem_.b;
    const bool scaled = problem_.b_scale.varies_with_k();
    std::array<float, kMaxTileColumns> scales;
    const auto read_scales = [&](int block) {
      for (int i = 0; i < span.columns.size(); ++i)
        scales[i] = problem_.b_scale.at(tile_.batch, span.columns.begin + i, block);
    };
    for (int k = k_block.begin; k < k_block.end; k += step, a.data += step) {
      Slice slice{.data = b_,
                  .stride = layout_.column_stride,
                  .rows = min(step, k_block.end - k),
                  .columns = span.columns.size()};
      if (const Row run = run_of(b, k, span.columns); usable_in_place(run, DType::kFloat32)) {
        slice.data = static_cast<const float*>(run.data);
        slice.stride = b.row;
      } else {
        for (int i = 0; i < slice.rows; ++i) {
          if (k + i + kThin < problem_.k) prefetch(run_of(b, k + i + kThin, span.columns));
          convert(run_of(b, k + i, span.columns), b_ + (i * slice.stride));
          if (!scaled) continue;
          if ((k + i) % problem_.b_block == 0) read_scales((k + i) / problem_.b_block);
          multiply_by(scales.data(), b_ + (i * slice.stride), slice.columns);
        }
      }
      kernels_.add_outer_products(a, slice, acc_ + span.place, layout_.column_stride);
    }
  }

  /// One k-block's sums of int8 are exact in fp32, but the total needs all 32 bits.
  void move_to_totals(std::size_t size) const {
#pragma omp simd
    for (std::size_t i = 0; i < size; ++i) {
      totals_[i] += static_cast<std::int32_t>(acc_[i]);
      acc_[i] = 0;
    }
  }

  const GemmProblem& problem_;
  const GemmKernels& kernels_;
  GemmTile tile_;
  Layout layout_;
  float *a_, *b_, *acc_;
  std::uint32_t* totals_;
};

}  // namespace

std::size_t scratch_floats(const GemmProblem& problem, const Tiling& tiling) {
  const int rows = min(tiling.rows, problem.rows);
  std::size_t most = Layout(problem, tiling, rows).size();
  for (int few = 1; problem.packed() && few < min(rows, kFewPackedRows); ++few)
    most = max(most, Layout(problem, tiling, few).size());
  return most;
}

void compute(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
             const GemmTile& tile, float* scratch) {
  Worker(problem, kernels, tiling, tile, scratch).run();
}

}  // namespace tilewright::cpu
