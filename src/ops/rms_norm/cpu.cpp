// RMS norm on the CPU, a row at a time. One pass adds the residual and sums the squares, and a
// second scales the row while it is still in the cache.
#include <array>
#include <cmath>

#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/rms_norm/op.h"

namespace tilewright::cpu {
namespace {

constexpr int kChunk = 512;

void normalise_row(const RmsNormProblem& problem, const Kernels& kernels, int batch, int row) {
  const auto chunk_of = [&](const Matrix& matrix, int column) {
    return row_of(matrix, matrix.offset(batch, row, column), min(kChunk, problem.columns - column));
  };
  const bool adds = problem.residual.data != nullptr;
  const Matrix& input = adds ? problem.residual : problem.x;
  std::array<float, kChunk> values;
  std::array<float, kChunk> others;

  double squares = 0;
  for (int column = 0; column < problem.columns; column += kChunk) {
    const Row chunk = chunk_of(input, column);
    kernels.read(chunk, values.data());
    if (adds) {
      kernels.read(chunk_of(problem.x, column), others.data());
      add_multiple(1.0F, others.data(), values.data(), chunk.count);
      kernels.write(values.data(), chunk);
      kernels.read(chunk, values.data());  // As it was rounded.
    }
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < chunk.count; ++i) squares += double{values[i]} * values[i];
  }

  const auto factor = static_cast<float>(1 / std::sqrt((squares / problem.columns) + problem.eps));
  others.fill(0.0F);
  for (int column = 0; column < problem.columns; column += kChunk) {
    const Row chunk = chunk_of(input, column);
    kernels.read(chunk, values.data());
    if (problem.weight.data != nullptr)
      kernels.read(chunk_of(problem.weight, column), others.data());
#pragma omp simd
    for (int i = 0; i < chunk.count; ++i) {
      values[i] = values[i] * factor * (others[i] + problem.weight_offset);
    }
    kernels.write(values.data(), chunk_of(problem.out, column));
  }
}

double steps(const RmsNormProblem& problem) {
  return 3.0 * problem.batch * problem.rows * problem.columns;
}

void compute(const RmsNormProblem& problem, const Kernels& kernels, int threads) {
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels)
  for (int index = 0; index < problem.batch * problem.rows; ++index) {
    normalise_row(problem, kernels, index / problem.rows, index % problem.rows);
  }
}

}  // namespace

void add_operators(OperatorList<RmsNormProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
