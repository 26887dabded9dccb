// Merges two partial attention results, a row at a time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/floats.h"
#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/merge/op.h"

namespace tilewright::cpu {
namespace {

constexpr double kEmpty = -std::numeric_limits<double>::infinity();
constexpr int kChunk = 512;

void merge_row(const MergeProblem& problem, const Kernels& kernels, std::int64_t index) {
  const std::int64_t row = index % problem.rows;
  const std::int64_t head = index / problem.rows % problem.heads;
  const std::int64_t batch = index / problem.rows / problem.heads;
  const double lse_a = host::load(problem.lse_a, problem.lse_a.offset(batch, head, row));
  const double lse_b = host::load(problem.lse_b, problem.lse_b.offset(batch, head, row));
  const double larger = max(lse_a, lse_b);
  const double origin = larger == kEmpty ? 0 : larger;
  const double total = std::exp(lse_a - origin) + std::exp(lse_b - origin);
  host::store(problem.lse, problem.lse.offset(batch, head, row), origin + std::log(total));

  std::array<float, kChunk> side;
  std::array<float, kChunk> sums;
  for (int column = 0; column < problem.dim; column += kChunk) {
    const int count = min(kChunk, problem.dim - column);
    const auto part = [&](const Strided& tensor) {
      return row_of(tensor, tensor.offset(batch, head, row, column), count);
    };
    const auto add = [&](const Strided& tensor, double lse) {
      if (lse == kEmpty) return;  // Its output may hold anything.
      const auto weight = static_cast<float>(std::exp(lse - origin) / total);
      kernels.read(part(tensor), side.data());
      add_multiple(weight, side.data(), sums.data(), count);
    };
    std::fill_n(sums.begin(), count, 0.0F);
    add(problem.out_a, lse_a);
    add(problem.out_b, lse_b);
    kernels.write(sums.data(), part(problem.out));
  }
}

double steps(const MergeProblem& problem) {
  return 2.0 * problem.batch * problem.heads * problem.rows * problem.dim;
}

void compute(const MergeProblem& problem, const Kernels& kernels, int threads) {
  const std::int64_t rows = std::int64_t{problem.batch} * problem.heads * problem.rows;
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels, rows)
  for (std::int64_t index = 0; index < rows; ++index) merge_row(problem, kernels, index);
}

}  // namespace

void add_operators(OperatorList<MergeProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
