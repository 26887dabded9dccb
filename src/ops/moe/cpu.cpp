// An expert layer's first and last steps: sorting tokens by expert, and summing their results.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "core/floats.h"
#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/moe/op.h"
#include "ops/quantize/cpu.h"

namespace tilewright::cpu {
namespace {

constexpr int kChunk = 512;

/// A counting sort. `offsets` holds counts, then each expert's next row, and so at last its end.
void sort_choices(const GatherProblem& problem) {
  std::int32_t* const offsets = problem.offsets;
  std::fill_n(offsets, problem.experts, 0);
  std::int32_t* place = problem.row_of_choice;
  for (int token = 0; token < problem.tokens; ++token) {
    for (int k = 0; k < problem.top_k; ++k, ++place) {
      const std::int64_t expert = problem.expert_ids.at(token, k);
      *place = expert >= 0 && expert < problem.experts ? static_cast<std::int32_t>(expert) : -1;
      if (*place >= 0) ++offsets[expert];
    }
  }
  std::exclusive_scan(offsets, offsets + problem.experts, offsets, 0);
  std::transform(problem.row_of_choice, place, problem.row_of_choice,
                 [offsets](std::int32_t expert) { return expert < 0 ? -1 : offsets[expert]++; });
}

Matrix one_row(Matrix matrix, std::int64_t row) {
  matrix.data = row_of(matrix, matrix.offset(0, row, 0), 0).data;
  return matrix;
}

float weight_of(const Matrix& weights, std::int64_t token, std::int64_t k) {
  if (weights.data == nullptr) return 1;
  return static_cast<float>(host::load(weights, weights.offset(0, token, k)));
}

void gather_row(const GatherProblem& problem, const Kernels& kernels, std::int64_t choice) {
  const int row = problem.row_of_choice[choice];
  if (row < 0) return;
  if (problem.row_weights != nullptr) {
    problem.row_weights[row] =
        weight_of(problem.weights, choice / problem.top_k, choice % problem.top_k);
  }
  const Matrix from = one_row(problem.x, choice / problem.top_k);
  const Matrix to = one_row(problem.rows, row);
  if (to.dtype != from.dtype) {
    quantize_row({.rows = 1,
                  .columns = problem.hidden,
                  .block_columns = problem.block,
                  .x = from,
                  .out = to,
                  .scale = one_row(problem.scales, row)},
                 kernels);
    return;
  }
  const int run = from.column == 1 ? problem.hidden : 1;
  for (std::int64_t column = 0; column < problem.hidden; column += run) {
    std::memcpy(row_of(to, column, run).data, row_of(from, column * from.column, run).data,
                static_cast<std::size_t>(run) * size_of(to.dtype));
  }
}

void combine_token(const CombineProblem& problem, const Kernels& kernels, std::int64_t token) {
  std::array<float, kChunk> terms;
  std::array<float, kChunk> sums;
  for (int column = 0; column < problem.hidden; column += kChunk) {
    const int count = min(kChunk, problem.hidden - column);
    std::fill_n(sums.begin(), count, 0.0F);
    for (int k = 0; k < problem.top_k; ++k) {
      const int row = problem.row_of_choice[(token * problem.top_k) + k];
      if (row < 0) continue;
      kernels.read(row_of(problem.rows, problem.rows.offset(0, row, column), count), terms.data());
      add_multiple(weight_of(problem.weights, token, k), terms.data(), sums.data(), count);
    }
    if (const Matrix& residual = problem.residual; residual.data != nullptr) {
      kernels.read(row_of(residual, residual.offset(0, token, column), count), terms.data());
      add_multiple(1.0F, terms.data(), sums.data(), count);
    }
    kernels.write(sums.data(), row_of(problem.out, problem.out.offset(0, token, column), count));
  }
}

double steps(const GatherProblem& problem) {
  return 1.0 * problem.tokens * problem.top_k * (problem.hidden + 1);
}

void compute(const GatherProblem& problem, const Kernels& kernels, int threads) {
  sort_choices(problem);
  const std::int64_t choices = std::int64_t{problem.tokens} * problem.top_k;
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels, choices)
  for (std::int64_t choice = 0; choice < choices; ++choice) gather_row(problem, kernels, choice);
}

double steps(const CombineProblem& problem) {
  return 1.0 * problem.tokens * (problem.top_k + 1) * problem.hidden;
}

void compute(const CombineProblem& problem, const Kernels& kernels, int threads) {
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels)
  for (int token = 0; token < problem.tokens; ++token) combine_token(problem, kernels, token);
}

}  // namespace

void add_operators(OperatorList<GatherProblem>& list) { add_row_operators(list, steps, compute); }

void add_operators(OperatorList<CombineProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
