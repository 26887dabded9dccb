#include "ops/gemm/cpu/epilogue.h"

#include <array>
#include <cstdint>

#include "core/host_device.h"
#include "cpu/rows.h"

namespace tilewright::cpu {
namespace {

using RowBuffer = std::array<float, kMaxTileColumns>;

/// Unsigned sums wrap.
void finish_integers(const GemmProblem& problem, const GemmTile& tile,
                     const GemmAccumulators& acc) {
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const std::uint32_t* totals = acc.totals + ((row - tile.rows.begin) * acc.stride);
    for (int column = tile.columns.begin; column < tile.columns.end; ++column) {
      const auto element = [&](const Matrix& matrix) -> std::int32_t& {
        return static_cast<std::int32_t*>(matrix.data)[matrix.offset(tile.batch, row, column)];
      };
      std::uint32_t total = totals[column - tile.columns.begin];
      if (problem.bias.data != nullptr) total += element(problem.bias);
      if (problem.c.data != nullptr) total += element(problem.c);
      const auto value = static_cast<std::int32_t>(total);
      element(problem.out) = problem.activation == Activation::kRelu ? max(value, 0) : value;
    }
  }
}

/// 1 for scales that vary with K, which have gone into the operands.
float final_scale(const OperandScale& scale, int batch, int mn) {
  return scale.varies_with_k() ? 1.0F : scale.at(batch, mn);
}

/// (alpha * scales * acc + bias + beta * c) * row weight
void apply_linear_terms(const GemmProblem& problem, const GemmKernels& kernels,
                        const GemmTile& tile, const ColumnSpan& span, const GemmAccumulators& acc) {
  const int count = span.columns.size();
  const bool scaled = problem.b_scale.data != nullptr || problem.packing.global_scale != nullptr;
  RowBuffer scales;
  for (int i = 0; scaled && i < count; ++i) {
    const int column = span.columns.begin + i;
    scales[i] = final_scale(problem.b_scale, tile.batch, column) *
                problem.packing.global_scale_of(tile.batch, column);
  }

  RowBuffer terms;
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const std::int64_t start = ((row - tile.rows.begin) * acc.stride) + span.place;
    float* values = acc.values + start;
    for (int i = 0; acc.totals != nullptr && i < count; ++i)
      values[i] = static_cast<float>(static_cast<std::int32_t>(acc.totals[start + i]));
    const float factor = problem.alpha * final_scale(problem.a_scale, tile.batch, row);
    if (factor != 1) scale_by(factor, values, count);
    if (scaled) multiply_by(scales.data(), values, count);

    const auto add = [&](float weight, const Matrix& matrix) {
      if (matrix.data == nullptr) return;
      kernels.read(row_of(matrix, matrix.offset(tile.batch, row, span.columns.begin), count),
                   terms.data());
      add_multiple(weight, terms.data(), values, count);
    };
    add(1.0F, problem.bias);
    add(problem.beta, problem.c);
    if (problem.row_weights != nullptr) scale_by(problem.row_weights[row], values, count);
  }
}

void round_step(const Gate& gate, const GemmKernels& kernels, float* values, int count) {
  if (!gate.bfloat16_steps) return;
  std::array<std::uint16_t, kMaxTileColumns> narrow;
  const Row row{.data = narrow.data(), .dtype = DType::kBFloat16, .stride = 1, .count = count};
  kernels.write(values, row);
  kernels.read(row, values);
}

/// Leaves the results at the start of `values`.
void apply_gate(const GemmProblem& problem, const GemmKernels& kernels, float* values, int up_place,
                int count) {
  const Gate& gate = problem.gate;
  const bool interleaved = gate.layout == Gate::Layout::kInterleaved;
  const std::int64_t step = interleaved ? 2 : 1;
  const float* raw_ups = values + (interleaved ? 1 : up_place);
  RowBuffer ups;
  for (int i = 0; i < count; ++i) {
    ups[i] = raw_ups[i * step];
    values[i] = values[i * step];
  }
  round_step(gate, kernels, values, count);
  round_step(gate, kernels, ups.data(), count);
  for (int i = 0; i < count; ++i) {
    ups[i] = clamp(ups[i], -gate.limit, gate.limit) + gate.up_offset;
    values[i] = min(values[i], gate.limit);
  }
  kernels.activate(problem.activation, gate.silu_alpha, values, count);
  round_step(gate, kernels, values, count);
  multiply_by(ups.data(), values, count);
}

}  // namespace

void finish(const GemmProblem& problem, const GemmKernels& kernels, const GemmTile& tile,
            const GemmAccumulators& acc) {
  const Matrix& out = problem.out;
  if (out.dtype == DType::kInt32) {
    finish_integers(problem, tile, acc);
    return;
  }
  const std::array spans = spans_of(problem, tile.columns);
  for (const ColumnSpan& span : spans) {
    if (span.columns.size() > 0) apply_linear_terms(problem, kernels, tile, span, acc);
  }
  const int count = tile.columns.size();
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    float* values = acc.values + ((row - tile.rows.begin) * acc.stride);
    if (problem.gated()) {
      apply_gate(problem, kernels, values, spans[1].place, count);
    } else {
      kernels.activate(problem.activation, problem.gate.silu_alpha, values, count);
    }
    kernels.write(values, row_of(out, out.offset(tile.batch, row, tile.columns.begin), count));
  }
}

}  // namespace tilewright::cpu
