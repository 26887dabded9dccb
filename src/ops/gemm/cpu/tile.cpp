#include "ops/gemm/cpu/tile.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "cpu/rows.h"
#include "ops/gemm/cpu/epilogue.h"

namespace tilewright::cpu {
namespace {

/// An odd number of cache lines, so that a column's elements fall into different sets.
int padded(int floats) { return round_up(floats, 2 * kMaxLanes) + kMaxLanes; }

/// How a thread's scratch memory is divided, in floats.
struct Layout {
  int depth_stride, column_stride;
  std::size_t a, b, sums, totals;

  Layout(const GemmProblem& problem, const Tiling& tiling)
      : depth_stride(padded(min(tiling.depth, problem.depth))),
        column_stride(padded(min(tiling.columns, problem.columns) + kMaxLanes)),
        a(static_cast<std::size_t>(min(tiling.rows, problem.rows)) * depth_stride),
        b(runs_along_depth(problem) ? kDotColumns * depth_stride
                                    : min(kProductDepth, problem.depth) * column_stride),
        sums(static_cast<std::size_t>(min(tiling.rows, problem.rows)) * column_stride),
        totals(problem.a.dtype == DType::kInt8 ? sums : 0) {}
};

class Worker {
 public:
  Worker(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
         const ProductTile& tile, float* scratch)
      : problem_(problem),
        kernels_(kernels),
        tiling_(tiling),
        tile_(tile),
        layout_(problem, tiling),
        a_(scratch),
        b_(a_ + layout_.a),
        sums_(b_ + layout_.b),
        totals_(reinterpret_cast<std::uint32_t*>(sums_ + layout_.sums)) {}

  void run() const {
    const std::array parts = parts_of(problem_, tile_.columns);
    const std::size_t size = static_cast<std::size_t>(tile_.rows.size()) * layout_.column_stride;
    const bool exact = layout_.totals > 0;
    std::fill_n(sums_, size, 0.0F);
    if (exact) std::fill_n(totals_, size, 0);

    for (int k = 0; k < problem_.depth; k += tiling_.depth) {
      const Range depth{.begin = k, .end = min(problem_.depth, k + tiling_.depth)};
      const Slice a = convert_a(depth);
      for (const Part& part : parts) {
        if (part.columns.size() == 0) continue;
        if (runs_along_depth(problem_)) {
          add_dots(a, depth, part);
        } else {
          add_products(a, depth, part);
        }
      }
      if (exact) move_to_totals(size);
    }
    finish(problem_, kernels_, tile_,
           {.values = sums_, .totals = exact ? totals_ : nullptr, .stride = layout_.column_stride});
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

  /// Other scales wait for the finished sum.
  void apply_block_scales(const OperandScale& scale, int line, Range depth, float* values) const {
    if (!scale.varies_with_depth()) return;
    for (int k = 0; k < depth.size(); k += kScaleBlock) {
      scale_by(scale.at(tile_.batch, line, (depth.begin + k) / kScaleBlock), values + k,
               min(kScaleBlock, depth.size() - k));
    }
  }

  [[nodiscard]] Slice convert_a(Range depth) const {
    const Matrix& a = problem_.a;
    const Range rows = tile_.rows;
    const std::ptrdiff_t stride = layout_.depth_stride;
    const bool by_columns = a.row == 1 && a.column > 1 && rows.size() > kFewRows;
    if (by_columns) {
      std::array<float, kMaxTileRowsOfProduct> column;
      for (int k = 0; k < round_up(depth.size(), kMaxLanes); ++k) {
        if (k < depth.size())
          kernels_.read(run_of(transposed(a), depth.begin + k, rows), column.data());
        if (k == depth.size()) column.fill(0.0F);
        for (int row = 0; row < rows.size(); ++row) a_[(row * stride) + k] = column[row];
      }
    }
    for (int row = rows.begin; row < rows.end; ++row) {
      float* values = a_ + ((row - rows.begin) * stride);
      if (!by_columns) convert(run_of(a, row, depth), values);
      apply_block_scales(problem_.a_scale, row, depth, values);
    }
    return {.data = a_, .stride = stride, .rows = rows.size(), .columns = depth.size()};
  }

  /// A few columns of b at a time stay in the L1 cache while all of a passes.
  void add_dots(const Slice& a, Range depth, const Part& part) const {
    const Matrix b = transposed(problem_.b);
    const auto [first, end] = part.columns;
    float* sums = sums_ + part.place;
    const Row run = run_of(b, first, depth);
    if (usable_in_place(run, DType::kFloat32) || usable_in_place(run, DType::kBFloat16)) {
      kernels_.stream_dots(
          a, {.data = run.data, .stride = b.row, .rows = end - first, .columns = run.count},
          run.dtype, sums, layout_.column_stride);
      return;
    }
    for (int column = first; column < end; column += kDotColumns) {
      const Slice slice{.data = b_,
                        .stride = layout_.depth_stride,
                        .rows = min(kDotColumns, end - column),
                        .columns = depth.size()};
      for (int i = 0; i < slice.rows; ++i) {
        if (column + i + kDotColumns < end) prefetch(run_of(b, column + i + kDotColumns, depth));
        convert(run_of(b, column + i, depth), b_ + (i * slice.stride));
        apply_block_scales(problem_.b_scale, column + i, depth, b_ + (i * slice.stride));
      }
      kernels_.add_dots(a, slice, sums + (column - first), layout_.column_stride);
    }
  }

  void add_products(Slice a, Range depth, const Part& part) const {
    // With few rows, b's slice is used at once, and so should fit the L1 cache.
    constexpr int kThin = 8;
    const int step = a.rows <= kFewRows ? kThin : kProductDepth;
    const Matrix& b = problem_.b;
    const bool scaled = problem_.b_scale.varies_with_depth();
    std::array<float, kMaxTileColumns> scales;
    for (int k = depth.begin; k < depth.end; k += step, a.data += step) {
      Slice slice{.data = b_,
                  .stride = layout_.column_stride,
                  .rows = min(step, depth.end - k),
                  .columns = part.columns.size()};
      if (scaled && k % kScaleBlock == 0) {
        for (int i = 0; i < slice.columns; ++i)
          scales[i] = problem_.b_scale.at(tile_.batch, part.columns.begin + i, k / kScaleBlock);
      }
      if (const Row run = run_of(b, k, part.columns); usable_in_place(run, DType::kFloat32)) {
        slice.data = static_cast<const float*>(run.data);
        slice.stride = b.row;
      } else {
        for (int i = 0; i < slice.rows; ++i) {
          if (k + i + kThin < problem_.depth) prefetch(run_of(b, k + i + kThin, part.columns));
          convert(run_of(b, k + i, part.columns), b_ + (i * slice.stride));
          if (scaled) multiply_by(scales.data(), b_ + (i * slice.stride), slice.columns);
        }
      }
      kernels_.add_products(a, slice, sums_ + part.place, layout_.column_stride);
    }
  }

  /// One step's sums of int8 are exact in fp32, but the total needs all 32 bits.
  void move_to_totals(std::size_t size) const {
#pragma omp simd
    for (std::size_t i = 0; i < size; ++i) {
      totals_[i] += static_cast<std::int32_t>(sums_[i]);
      sums_[i] = 0;
    }
  }

  const GemmProblem& problem_;
  const GemmKernels& kernels_;
  Tiling tiling_;
  ProductTile tile_;
  Layout layout_;
  float *a_, *b_, *sums_;
  std::uint32_t* totals_;
};

}  // namespace

std::size_t scratch_floats(const GemmProblem& problem, const Tiling& tiling) {
  const Layout layout(problem, tiling);
  return layout.a + layout.b + layout.sums + layout.totals;
}

void compute(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
             const ProductTile& tile, float* scratch) {
  Worker(problem, kernels, tiling, tile, scratch).run();
}

}  // namespace tilewright::cpu
