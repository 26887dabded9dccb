// Products, rounding to fp8, and the routing of an expert layer.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <vector>

#include "core/floats.h"
#include "reference/reference.h"

namespace tilewright::reference {
namespace {

double load(const Matrix& matrix, int batch, int row, int column) {
  if (matrix.data == nullptr) return 0;
  const std::int64_t offset = matrix.offset(batch, row, column);
  if (matrix.dtype == DType::kInt8) return static_cast<const std::int8_t*>(matrix.data)[offset];
  if (matrix.dtype == DType::kInt32) return static_cast<const std::int32_t*>(matrix.data)[offset];
  return host::load(matrix, offset);
}

/// Sums of int8 products are exact in fp64, and wrap here.
double wrapped(double value) { return static_cast<std::int32_t>(static_cast<std::int64_t>(value)); }

void store(const Matrix& matrix, int batch, int row, int column, double value) {
  const std::int64_t offset = matrix.offset(batch, row, column);
  if (matrix.dtype == DType::kInt32) {
    static_cast<std::int32_t*>(matrix.data)[offset] = static_cast<std::int32_t>(value);
  } else {
    host::store(matrix, offset, value);
  }
}

double activate(const GemmProblem& p, double x) {
  switch (p.activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) /
             2;
    case Activation::kSilu:
      return x / (1 + std::exp(-p.gate.silu_alpha * x));
  }
  return x;
}

/// One element, before the activation.
double linear(const GemmProblem& p, int batch, int row, int column) {
  double sum = 0;
  for (int k = 0; k < p.depth; ++k) {
    const double a = load(p.a, batch, row, k) * p.a_scale.at(batch, row, k / kScaleBlock);
    const double b = load(p.b, batch, k, column) * p.b_scale.at(batch, column, k / kScaleBlock);
    sum += a * b;
  }
  sum =
      (p.alpha * sum) + load(p.bias, batch, row, column) + (p.beta * load(p.c, batch, row, column));
  return p.out.dtype == DType::kInt32 ? wrapped(sum) : sum;
}

double rounded(const Gate& gate, double value) {
  if (!gate.bfloat16_steps) return value;
  return static_cast<float>(host::BFloat16(static_cast<float>(value)));
}

double element(const GemmProblem& p, int batch, int row, int column) {
  const double weight = p.row_weights != nullptr ? p.row_weights[row] : 1;
  if (!p.gated()) return activate(p, weight * linear(p, batch, row, column));
  const auto input = [&](int place) { return rounded(p.gate, linear(p, batch, row, place)); };
  const double limit = p.gate.limit;
  const double gate = std::min(input(p.gate_column(column)), limit);
  const double up = std::clamp(input(p.up_column(column)), -limit, limit);
  return rounded(p.gate, activate(p, gate)) * (up + p.gate.up_offset);
}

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

Matrix row_of(Matrix matrix, int row) {
  matrix.data =
      static_cast<char*>(matrix.data) + (matrix.offset(0, row, 0) * size_of(matrix.dtype));
  return matrix;
}

void copy_token(const GatherProblem& p, int token, int row) {
  if (p.scales.data != nullptr) {
    run(QuantizeProblem{.rows = 1,
                        .columns = p.hidden,
                        .block_columns = kScaleBlock,
                        .x = row_of(p.x, token),
                        .out = row_of(p.rows, row),
                        .scale = row_of(p.scales, row)});
    return;
  }
  for (int column = 0; column < p.hidden; ++column)
    store(p.rows, 0, row, column, load(p.x, 0, token, column));
}

}  // namespace

void run(const GemmProblem& problem) {
  const auto fill = [&](int batch, Range rows, auto value) {
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = 0; column < problem.out_columns(); ++column) {
        store(problem.out, batch, row, column, value(row, column));
      }
    }
  };
  Range rows{.end = problem.grouped ? 0 : problem.rows};
  for (int batch = 0; batch < problem.batch; ++batch) {
    if (problem.grouped) rows = problem.groups().rows_of(batch);
    fill(batch, rows, [&](int row, int column) { return element(problem, batch, row, column); });
  }
  fill(0, {.begin = rows.end, .end = problem.rows},
       [](int /*row*/, int /*column*/) { return 0.0; });
}

void run(const QuantizeProblem& problem) {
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

void run(const GatherProblem& problem) {
  std::vector<std::vector<int>> choices_of(problem.experts);
  for (int choice = 0; choice < problem.tokens * problem.top_k; ++choice) {
    const std::int64_t id = problem.expert_ids.at(choice / problem.top_k, choice % problem.top_k);
    if (id >= 0 && id < problem.experts) choices_of[id].push_back(choice);
    problem.row_of_choice[choice] = -1;
  }
  int row = 0;
  for (int expert = 0; expert < problem.experts; ++expert) {
    for (const int choice : choices_of[expert]) {
      copy_token(problem, choice / problem.top_k, row);
      if (problem.row_weights != nullptr) {
        problem.row_weights[row] = static_cast<float>(
            load(problem.weights, 0, choice / problem.top_k, choice % problem.top_k));
      }
      problem.row_of_choice[choice] = row++;
    }
    problem.offsets[expert] = row;
  }
}

void run(const CombineProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) {
    for (int column = 0; column < problem.hidden; ++column) {
      double sum = 0;
      for (int k = 0; k < problem.top_k; ++k) {
        const int row = problem.row_of_choice[(token * problem.top_k) + k];
        const double weight =
            problem.weights.data != nullptr ? load(problem.weights, 0, token, k) : 1;
        if (row >= 0) sum += weight * load(problem.rows, 0, row, column);
      }
      store(problem.out, 0, token, column, sum);
    }
  }
}

}  // namespace tilewright::reference
