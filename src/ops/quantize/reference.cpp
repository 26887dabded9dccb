// The definition of rounding to fp8.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/indices.h"
#include "core/matrix_elements.h"
#include "ops/quantize/op.h"
#include "ops/rms_norm/op.h"

namespace tilewright::reference {
namespace {

/// The scales are part of the result, so this is defined in fp32 and every back end gets its bits.
void quantize_block(const QuantizeProblem& p, int batch, Range rows, Range columns) {
  const auto for_each_value = [&](auto visit) {
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column) {
        visit(row, column, static_cast<float>(load(p.x, batch, row, column)));
      }
    }
  };
  float largest = 0;
  for_each_value([&](int /*row*/, int /*column*/, float x) {
    if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
  });
  const float range = p.out.dtype == DType::kFloat8E4M3 ? 448 : 57344;
  const float scale = std::max(largest / range, std::numeric_limits<float>::min());
  store(p.scale, batch, rows.begin / p.block_rows, columns.begin / p.block_columns, scale);
  for_each_value(
      [&](int row, int column, float x) { store(p.out, batch, row, column, x / scale); });
}

void quantize_blocks(const QuantizeProblem& problem) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int row = 0; row < problem.rows; row += problem.block_rows) {
      for (int column = 0; column < problem.columns; column += problem.block_columns) {
        quantize_block(
            problem, batch, {.begin = row, .end = std::min(row + problem.block_rows, problem.rows)},
            {.begin = column, .end = std::min(column + problem.block_columns, problem.columns)});
      }
    }
  }
}

}  // namespace

void run(const QuantizeProblem& problem) {
  if (!problem.norm.exists()) {
    quantize_blocks(problem);
    return;
  }
  std::vector<std::byte> normalised(NormThenRounding(problem, 0).pass.bytes());
  const NormThenRounding steps(problem, reinterpret_cast<std::uintptr_t>(normalised.data()));
  run(steps.pass.problem());
  quantize_blocks(steps.rest);
}

}  // namespace tilewright::reference
