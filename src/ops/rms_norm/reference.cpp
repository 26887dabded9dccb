// The definition of RMS normalisation.
#include <cmath>

#include "core/matrix_elements.h"
#include "ops/rms_norm/op.h"

namespace tilewright::reference {
namespace {

void normalise_row(const RmsNormProblem& p, int batch, int row) {
  const bool adds = p.residual.data != nullptr;
  for (int column = 0; adds && column < p.columns; ++column) {
    store(p.residual, batch, row, column,
          load(p.residual, batch, row, column) + load(p.x, batch, row, column));
  }
  const auto input = [&](int column) { return load(adds ? p.residual : p.x, batch, row, column); };

  double squares = 0;
  for (int column = 0; column < p.columns; ++column) squares += input(column) * input(column);
  const double rms = std::sqrt((squares / p.columns) + p.eps);
  for (int column = 0; column < p.columns; ++column) {
    const double weight = load(p.weight, 0, 0, column) + p.weight_offset;
    store(p.out, batch, row, column, input(column) / rms * weight);
  }
}

}  // namespace

void run(const RmsNormProblem& problem) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int row = 0; row < problem.rows; ++row) normalise_row(problem, batch, row);
  }
}

}  // namespace tilewright::reference
