// The definition of dense and grouped GEMM, one element at a time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <vector>

#include "core/floats.h"
#include "core/matrix_elements.h"
#include "ops/gemm/op.h"
#include "ops/gemm/rounding_pass.h"
#include "ops/quantize/op.h"

namespace tilewright::reference {
namespace {

/// Sums of int8 products are exact in fp64, and wrap here.
double wrapped(double value) { return static_cast<std::int32_t>(static_cast<std::int64_t>(value)); }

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

/// What the norm divides a row of a by.
double rms_of(const GemmProblem& p, int batch, int row) {
  double squares = 0;
  for (int k = 0; k < p.k; ++k) squares += load(p.a, batch, row, k) * load(p.a, batch, row, k);
  return std::sqrt((squares / p.k) + p.norm.eps);
}

/// The true value of a packed weight.
double packed_weight(const GemmProblem& p, int batch, int k, int column) {
  // The inverse of k_of_nibble.
  const int word = (k / kChunkCodes * kChunkWords) + (k % 8 / 2);
  const int nibble = (k % kChunkCodes / 8) + (4 * (k % 2));
  const std::int64_t place = p.b.offset(batch, (4 * word) + (nibble / 2), column);
  const int code = (static_cast<const std::uint8_t*>(p.b.data)[place] >> (4 * (nibble % 2))) & 15;

  const Packing& packing = p.packing;
  const std::int64_t offset = packing.offset(batch, k >> packing.group_shift, column);
  const Matrix scales{.data = const_cast<void*>(packing.scales), .dtype = packing.scale_dtype};
  const double scale =
      scales.dtype == DType::kFloat8E8M0
          ? static_cast<float>(static_cast<const host::Float8E8M0*>(scales.data)[offset])
          : host::load(scales, offset);
  if (packing.format == WeightFormat::kInt4)
    return (code - (packing.zeros != nullptr ? packing.zeros[offset] : kUsualZero)) * scale;
  constexpr std::array kE2m1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return (code < 8 ? 1 : -1) * kE2m1[code % 8] * scale * packing.global_scale_of(batch, column);
}

/// One element, before the activation.
double linear(const GemmProblem& p, int batch, int row, int column) {
  const double rms = p.norm.exists() ? rms_of(p, batch, row) : 1;
  double sum = 0;
  for (int k = 0; k < p.k; ++k) {
    const int place = p.packing.column_of_a(batch, k, p.k);
    double a = load(p.a, batch, row, place) * p.a_scale.at(batch, row, k / p.a_block);
    if (p.norm.exists()) a = a / rms * (load(p.norm.weight, 0, 0, place) + p.norm.weight_offset);
    const double b = p.packed() ? packed_weight(p, batch, k, column) : load(p.b, batch, k, column);
    sum += a * (b * p.b_scale.at(batch, column, k / p.b_block));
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

void multiply(const GemmProblem& problem) {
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

}  // namespace

void run(const GemmProblem& problem) {
  if (!problem.rounding.exists()) {
    multiply(problem);
    return;
  }
  std::vector<std::byte> buffer(ProductThenRounding(problem).bytes);
  const ProductThenRounding steps(problem, reinterpret_cast<std::uintptr_t>(buffer.data()));
  multiply(steps.product);
  run(steps.pass);
}

}  // namespace tilewright::reference
