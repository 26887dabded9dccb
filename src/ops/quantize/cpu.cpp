// Rounds to fp8 in two passes: one finds each scale block's scale, and one divides by it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/quantize/cpu.h"
#include "ops/quantize/op.h"
#include "ops/rms_norm/with_pass.h"

namespace tilewright::cpu {
namespace {

constexpr int kChunk = 4 * kScaleBlock;
using Chunk = std::array<float, kChunk>;

float& scale_of(const QuantizeProblem& problem, std::int64_t batch, int row, int column) {
  const Matrix& scale = problem.scale;
  return static_cast<float*>(
      scale.data)[scale.offset(batch, row / problem.block_rows, column / problem.block_columns)];
}

/// Rows of scale blocks, in all matrices together.
std::int64_t scale_rows_of(const QuantizeProblem& problem) {
  return std::int64_t{problem.batch} * ceil_div(problem.rows, problem.block_rows);
}

void find_scales(const QuantizeProblem& problem, const Kernels& kernels, std::int64_t scale_row) {
  const int scale_rows = ceil_div(problem.rows, problem.block_rows);
  const std::int64_t batch = scale_row / scale_rows;
  const int first_row = static_cast<int>(scale_row % scale_rows) * problem.block_rows;
  const int end_row = min(problem.rows, first_row + problem.block_rows);
  const float largest = problem.out.dtype == DType::kFloat8E4M3 ? 448.0F : 57344.0F;

  Chunk values;
  Chunk maxima;
  for (int column = 0; column < problem.columns; column += kChunk) {
    const int count = min(kChunk, problem.columns - column);
    std::fill_n(maxima.begin(), count, 0.0F);
    for (int row = first_row; row < end_row; ++row) {
      kernels.read(row_of(problem.x, problem.x.offset(batch, row, column), count), values.data());
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        const float magnitude = std::abs(values[i]);
        maxima[i] = max(maxima[i], magnitude <= std::numeric_limits<float>::max() ? magnitude : 0);
      }
    }
    for (int i = 0; i < count; i += problem.block_columns) {
      const int end = min(count, i + problem.block_columns);
      const float maximum = *std::max_element(maxima.begin() + i, maxima.begin() + end);
      float& scale = scale_of(problem, batch, first_row, column + i);
      const bool opens_block = (column + i) % problem.block_columns == 0;
      scale = max(maximum / largest, opens_block ? std::numeric_limits<float>::min() : scale);
    }
  }
}

void round_row(const QuantizeProblem& problem, const Kernels& kernels, std::int64_t index) {
  const std::int64_t batch = index / problem.rows;
  const int row = static_cast<int>(index % problem.rows);
  Chunk values;
  for (int column = 0; column < problem.columns; column += kChunk) {
    const int count = min(kChunk, problem.columns - column);
    kernels.read(row_of(problem.x, problem.x.offset(batch, row, column), count), values.data());
    for (int begin = 0; begin < count; begin += problem.block_columns) {
      const float scale = scale_of(problem, batch, row, column + begin);
      const int end = min(count, begin + problem.block_columns);
#pragma omp simd
      for (int i = begin; i < end; ++i) values[i] /= scale;
    }
    kernels.write(values.data(),
                  row_of(problem.out, problem.out.offset(batch, row, column), count));
  }
}

double steps(const QuantizeProblem& problem) {
  return 4.0 * problem.batch * problem.rows * problem.columns;
}

void compute(const QuantizeProblem& problem, const Kernels& kernels, int threads) {
  const std::int64_t scale_rows = scale_rows_of(problem);
  const std::int64_t rows = std::int64_t{problem.batch} * problem.rows;
#pragma omp parallel num_threads(threads) default(none) shared(problem, kernels, scale_rows, rows)
  {
#pragma omp for
    for (std::int64_t scale_row = 0; scale_row < scale_rows; ++scale_row)
      find_scales(problem, kernels, scale_row);
#pragma omp for
    for (std::int64_t row = 0; row < rows; ++row) round_row(problem, kernels, row);
  }
}

}  // namespace

void quantize_row(const QuantizeProblem& problem, const Kernels& kernels) {
  find_scales(problem, kernels, 0);
  round_row(problem, kernels, 0);
}

void add_operators(OperatorList<QuantizeProblem>& list) {
  WithNormPass<NormThenRounding>::add_to(
      list, [](OperatorList<QuantizeProblem>& plain) { add_row_operators(plain, steps, compute); });
}

}  // namespace tilewright::cpu
