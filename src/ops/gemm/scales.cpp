#include "ops/gemm/scales.h"

#include <bit>
#include <cstdint>
#include <variant>

#include "core/overlap.h"
#include "core/reject.h"

namespace tilewright {
namespace {

/// A scale's sizes, lined up from the right. Those that it lacks are 1.
struct Shape {
  explicit Shape(const Argument& scale)
      : batch(scale.size_from_end(2)),
        rows(scale.size_from_end(1)),
        columns(scale.size_from_end(0)) {}

  [[nodiscard]] bool is(int r, int c) const { return rows == r && columns == c; }
  [[nodiscard]] bool spans(int gemms) const { return batch == 1 || batch == gemms; }

  int batch, rows, columns;
};

OperandScale scales_of_a(GemmProblem& p, const Argument& scale) {
  const Shape shape(scale);
  const int side = shape.columns == 1 ? kScaleBlock : block_side(1, p.k, 1, shape.columns);
  const bool fits = shape.is(1, 1) || (scale.rank() >= 2 && shape.rows == p.rows && side != 0);
  if (!fits || scale.rank() > 3 || !shape.spans(p.grouped ? 1 : p.batch)) {
    const char* rows = p.grouped ? "T" : "M";
    reject("a_scale has shape ", shape_of(scale.view()), ", but must hold one value, or be [", rows,
           ",1] = [", p.rows, ", 1] or [", rows, ",ceil(K/128)] = [", p.rows, ", ",
           scale_blocks(p.k), "], or [", p.rows, ", ", scale_blocks(p.k, kSmallScaleBlock),
           "] for blocks of 32", !p.grouped && p.batch != 1 ? ", with or without a leading L" : "");
  }
  p.a_block = static_cast<std::uint8_t>(side);
  const Matrix m = scale.matrix();
  return {.data = m.data, .batch = m.batch, .mn = m.row, .k = m.column, .bytes = size_of(m.dtype)};
}

OperandScale scales_of_b(GemmProblem& p, const Argument& scale) {
  const Matrix m = scale.matrix();
  const int bytes = size_of(m.dtype);
  if (p.grouped && scale.rank() == 1 && scale.size(0) == p.batch) {
    return {.data = m.data, .batch = m.column, .bytes = bytes};
  }
  const Shape shape(scale);
  const int k_blocks = scale_blocks(p.k);
  const int n_blocks = scale_blocks(p.columns);
  const bool one_value = shape.is(1, 1) && shape.spans(p.batch);
  const bool has_axes = p.grouped ? scale.rank() == 3 && shape.batch == p.batch
                                  : scale.rank() >= 2 && shape.spans(p.batch);
  // Where two forms have the same shape, they also have the same meaning.
  if (scale.rank() <= 3 && (one_value || (has_axes && shape.is(1, p.columns)))) {
    return {.data = m.data, .batch = m.batch, .mn = m.column, .bytes = bytes};
  }
  const int side = block_side(p.k, p.columns, shape.rows, shape.columns);
  if (scale.rank() <= 3 && has_axes && side != 0 && !p.packed()) {
    p.b_block = static_cast<std::uint8_t>(side);
    return block_scales(m, side);
  }
  if (p.packed()) {
    reject("b_scale has shape ", shape_of(scale.view()),
           ", but must hold one value, or one for each column, as b is packed with its own scales");
  }
  const int small_k = scale_blocks(p.k, kSmallScaleBlock);
  const int small_n = scale_blocks(p.columns, kSmallScaleBlock);
  if (p.grouped) {
    reject("b_scale has shape ", shape_of(scale.view()), ", but must hold one value, or be [G] = [",
           p.batch, "], [G,1,N] = [", p.batch, ", 1, ", p.columns,
           "] or [G,ceil(K/128),ceil(N/128)] = [", p.batch, ", ", k_blocks, ", ", n_blocks,
           "], or [", p.batch, ", ", small_k, ", ", small_n, "] for blocks of 32");
  }
  reject("b_scale has shape ", shape_of(scale.view()),
         ", but must hold one value, or be [1,N] = [1, ", p.columns,
         "] or [ceil(K/128),ceil(N/128)] = [", k_blocks, ", ", n_blocks, "], or [", small_k, ", ",
         small_n, "] for blocks of 32", p.batch != 1 ? ", with or without a leading L" : "");
}

}  // namespace

void add_scales(GemmProblem& problem, const Call& call, const Scale& a_scale, const Scale& b_scale,
                double alpha) {
  // In fp64, so that a large number and a small one cancel before anything is rounded.
  double factor = alpha;
  const auto read = [&](const char* name, const Scale& scale, bool takes_blocks,
                        auto interpret) -> OperandScale {
    const float* number = std::get_if<float>(&scale);
    if (problem.out.dtype == DType::kInt32 && (number == nullptr || *number != 1)) {
      reject(name, " is given, but an int32 output takes no scale: ask for a float out_dtype");
    }
    if (number != nullptr) {
      factor *= finite_float(name, *number);
      return {};
    }
    const Argument tensor = call.input(name, std::get<TensorView>(scale));
    tensor.require_type(kScaleTypes);
    const bool no_terms =
        problem.batch == 0 || problem.rows == 0 || problem.columns == 0 || problem.k == 0;
    if (no_terms && is_empty(tensor.view())) return {};
    const OperandScale result = interpret(problem, tensor);
    if (result.varies_with_k() && !takes_blocks) {
      reject(name, " has shape ", shape_of(tensor.view()),
             ", with a scale for each block of K, but a has dtype ", problem.a.dtype,
             ", and must be float8_e4m3fn or float8_e5m2 for that",
             &scale == &b_scale ? ", or have 16 bits over a b of 8" : "");
    }
    return no_terms ? OperandScale{} : result;
  };
  finite_float("alpha", alpha);
  const bool fp8 = is_fp8(problem.a.dtype);
  const bool widens = (features_of(problem) & kWideningWeights) != 0;
  problem.a_scale = read("a_scale", a_scale, fp8, scales_of_a);
  problem.b_scale = read("b_scale", b_scale, fp8 || widens, scales_of_b);
  problem.alpha = finite_float("alpha * a_scale * b_scale", factor);
}

OperandScale block_scales(const Matrix& scales, int side) {
  return {.data = scales.data,
          .batch = scales.batch,
          .mn = scales.column,
          .k = scales.row,
          .mn_shift = std::countr_zero(static_cast<unsigned>(side)),
          .bytes = size_of(scales.dtype)};
}

}  // namespace tilewright
