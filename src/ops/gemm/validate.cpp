// The rules for the arguments of dense, batched and grouped GEMMs.
#include "ops/gemm/validate.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/gemm/activation.h"
#include "ops/gemm/op.h"
#include "ops/gemm/packed/argument.h"
#include "ops/gemm/scales.h"
#include "ops/rms_norm/pass.h"

namespace tilewright {
namespace {

using enum DType;

constexpr std::array kOperandTypes{kFloat16, kBFloat16, kFloat32, kFloat8E4M3, kFloat8E5M2, kInt8};
constexpr std::array kOutputTypes{kFloat16, kBFloat16, kFloat32, kFloat8E4M3, kFloat8E5M2};
constexpr std::array kInt8OutputTypes{kInt32,   kFloat16,    kBFloat16,
                                      kFloat32, kFloat8E4M3, kFloat8E5M2};

constexpr WeightNames kWeightNames{"b",       "b.codes",        "b.scales",
                                   "b.zeros", "b.global_scale", "b.order"};

void require_matrices(const Argument& tensor, const char* layouts) {
  if (tensor.rank() != 2 && tensor.rank() != 3) {
    reject(tensor.name(), " has shape ", shape_of(tensor.view()), ", but must be ", layouts);
  }
}

/// Takes the types, and the sizes of one GEMM. The shape of `out` is compared later.
GemmProblem describe(const Argument& a, const WeightsArgument& weights, const Argument& out) {
  const Argument& b = weights.tensor();
  const bool packed = weights.is_packed();  // Then b is [N,K].
  if (b.size_from_end(packed ? 0 : 1) != a.size_from_end(0)) {
    reject("b has shape ", shape_of(b.view()), ", but must have K = ", a.size_from_end(0),
           packed ? " columns" : " rows", ", as a has shape ", shape_of(a.view()));
  }
  if (packed) {
    a.require_type(kComputeTypes, ", as b is packed");
  } else {
    a.require_type(kOperandTypes);
    require_weight_type(b, a);
  }
  out.require_type(a.dtype() == kInt8 ? std::span<const DType>(kInt8OutputTypes) : kOutputTypes,
                   ", given a's dtype (out_dtype sets it)");
  return {.rows = a.size_from_end(1),
          .columns = b.size_from_end(packed ? 1 : 0),
          .k = a.size_from_end(0),
          .a = a.matrix(),
          .b = packed ? transposed(weights.matrix()) : weights.matrix(),
          .out = out.matrix(),
          .packing = weights.packing()};
}

/// `bias` or `c`.
Matrix addend(const GemmProblem& problem, const Argument& tensor) {
  if (problem.out.dtype == kInt32) {
    tensor.require_type(std::array{kInt32}, ", as the output is");
  } else {
    tensor.require_type(kComputeTypes);
  }
  return tensor.matrix();
}

void add_bias(GemmProblem& problem, const Argument& bias) {
  const int rows = bias.size_from_end(1);
  const int columns = bias.size_from_end(0);
  const bool by_column = rows == 1 && columns == problem.columns;
  const bool by_row = bias.rank() == 2 && rows == problem.rows && columns == 1;
  if (bias.rank() == 0 || bias.rank() > 2 || !(by_column || by_row)) {
    reject("bias has shape ", shape_of(bias.view()), ", but must be [N] = [", problem.columns,
           "] or [M,1] = [", problem.rows, ", 1]");
  }
  problem.bias = addend(problem, bias);
}

void add_c(GemmProblem& problem, const Argument& c, const Argument& out) {
  bool broadcasts = c.rank() <= out.rank();
  for (int back = 0; back < c.rank(); ++back) {
    broadcasts &= c.size_from_end(back) == 1 || c.size_from_end(back) == out.size_from_end(back);
  }
  if (!broadcasts) {
    reject("c has shape ", shape_of(c.view()), ", but must broadcast to the output's ",
           shape_of(out.view()));
  }
  require_same_or_apart(out, c);
  const Matrix matrix = addend(problem, c);
  if (problem.beta != 0) problem.c = matrix;
}

void require_exact_arithmetic(const GemmArguments& arguments, double beta) {
  constexpr const char* kReason = " for an int32 output: ask for a float out_dtype";
  if (arguments.gated) reject("gated is true, but must be false", kReason);
  if (arguments.alpha != 1) reject("alpha is ", arguments.alpha, ", but must be 1", kReason);
  if (beta != 0 && beta != 1) reject("beta is ", beta, ", but must be 0 or 1", kReason);
  if (arguments.activation != Activation::kNone && arguments.activation != Activation::kRelu) {
    reject("activation is \"", name_of(arguments.activation), "\", but must be none or \"relu\"",
           kReason);
  }
}

void add_gate(GemmProblem& problem, const Argument& b, const GemmArguments& arguments) {
  if (problem.columns % 2 != 0) {
    reject(
        "b has shape ", shape_of(b.view()), ", but must have an even number of ",
        problem.packed() ? "rows, as gated is true: [2I,K]" : "columns, as gated is true: [K,2I]");
  }
  if (arguments.c) reject("c is given, but must be left out, as gated is true");
  problem.gate.layout = Gate::Layout::kHalves;
}

void add_norm(GemmProblem& problem, const Call& call, const GemmArguments& arguments) {
  problem.norm =
      validate_norm(call, arguments.norm_weight, arguments.norm_eps, arguments.norm_offset, "[K]");
  const float* a_scale = std::get_if<float>(&arguments.a_scale);
  if (arguments.norm_weight && (a_scale == nullptr || *a_scale != 1)) {
    reject("a_scale is given, but must be left out, as norm_weight is given");
  }
}

/// GEMMs that share b are one taller GEMM, if their rows are evenly spaced. That fills tiles and
/// reads b once: a linear layer's input is often [L,1,K].
void stack_batch(GemmProblem& p) {
  const std::int64_t rows = std::int64_t{p.batch} * p.rows;
  if (p.batch < 2 || rows > kMaxLength || p.b.batch != 0 || p.b_scale.batch != 0) return;
  if (p.packing.varies_with_batch()) return;
  const auto even = [&](std::int64_t batch, std::int64_t row) {
    return p.rows == 1 || batch == row * p.rows;
  };
  const std::array matrices{&p.a, &p.out, &p.bias, &p.c};
  if (p.a.batch == 0 || !even(p.a_scale.batch, p.a_scale.mn) ||
      !std::ranges::all_of(matrices, [&](const Matrix* m) { return even(m->batch, m->row); })) {
    return;
  }
  const auto stack = [&](std::int64_t& batch, std::int64_t& row) {
    if (p.rows == 1) row = batch;
    batch = 0;
  };
  for (Matrix* matrix : matrices) stack(matrix->batch, matrix->row);
  stack(p.a_scale.batch, p.a_scale.mn);
  p.batch = 1;
  p.rows = static_cast<int>(rows);
}

GemmProblem describe_dense(const Call& call, const Argument& out, const GemmArguments& arguments) {
  const Argument& a = call.first();
  const WeightsArgument weights(call, kWeightNames, arguments.b, arguments.packed_b);
  const Argument& b = weights.tensor();
  require_matrices(a, "[M,K] or [L,M,K]");
  require_matrices(b, "[K,N] or [L,K,N]");
  GemmProblem problem = describe(a, weights, out);

  problem.batch = a.size_from_end(2) == 1 ? b.size_from_end(2) : a.size_from_end(2);
  if (b.size_from_end(2) != 1 && b.size_from_end(2) != problem.batch) {
    reject("b has shape ", shape_of(b.view()), ", but must hold 1 or L = ", problem.batch,
           " matrices, as a has shape ", shape_of(a.view()));
  }
  if (arguments.gated) add_gate(problem, b, arguments);
  if (a.rank() == 3 || b.rank() == 3) {
    out.require_shape({problem.batch, problem.rows, problem.out_columns()},
                      problem.gated() ? "[L,M,I]" : "[L,M,N]");
  } else {
    out.require_shape({problem.rows, problem.out_columns()}, problem.gated() ? "[M,I]" : "[M,N]");
  }
  add_norm(problem, call, arguments);

  problem.activation = known_activation(arguments.activation);
  const double beta = arguments.beta.value_or(arguments.c ? 1 : 0);
  if (out.dtype() == kInt32) require_exact_arithmetic(arguments, beta);
  problem.beta = finite_float("beta", beta);
  if (arguments.bias) add_bias(problem, call.input("bias", *arguments.bias));
  if (arguments.c) {
    add_c(problem, Argument("c", *arguments.c, a), out);
  } else if (beta != 0) {
    reject("beta is ", beta, ", but must be 0 unless c is given");
  }
  add_scales(problem, call, arguments.a_scale, arguments.b_scale, arguments.alpha);
  stack_batch(problem);
  return problem;
}

}  // namespace

void require_weight_type(const Argument& weights, const Argument& input) {
  const DType given = weights.dtype();
  if (given == input.dtype()) return;
  if (is_fp8(input.dtype())) {
    weights.require_type(kFloat8Types, ", given a's dtype");
    return;
  }
  const bool widens = size_of(input.dtype()) == 2;
  if (widens && (is_fp8(given) || given == kInt8)) return;
  reject(weights.name(), " has dtype ", given, ", but must be ", input.dtype(), ", as ",
         input.name(), " is", widens ? ", or else float8_e4m3fn, float8_e5m2 or int8" : "",
         given == kUInt8 ? ": 4-bit codes go through pack_weights" : "");
}

void require_same_or_apart(const Argument& out, const Argument& addend) {
  const Matrix a = out.matrix();
  const Matrix b = addend.matrix();
  const bool same = a.data == b.data && a.dtype == b.dtype && a.batch == b.batch &&
                    a.row == b.row && a.column == b.column;
  if (!same) out.require_apart_from(addend);
}

GemmProblem validate(const GemmArguments& arguments, Purpose purpose) {
  Call call("a", arguments.a, purpose);
  return describe_dense(call, call.output("out", arguments.out), arguments);
}

GemmProblem validate(const GemmQuantizeArguments& arguments, Purpose purpose) {
  Call call("a", arguments.a, purpose);
  const Argument& a = call.first();
  const Argument out = call.output("out", arguments.out);
  const Argument scale = call.output("scale", arguments.scale);
  a.require_rank(2, "[M,K]");
  call.input("b", arguments.b).require_rank(2, "[K,N]");
  out.require_type(std::array{kFloat8E4M3});
  GemmProblem problem = describe_dense(call, out,
                                       {.b = arguments.b,
                                        .bias = arguments.bias,
                                        .activation = arguments.activation,
                                        .a_scale = arguments.a_scale,
                                        .b_scale = arguments.b_scale,
                                        .gated = arguments.gated});
  scale.require_shape({problem.rows, scale_blocks(problem.out_columns())}, "[M,blocks of 128]");
  scale.require_type(std::array{kFloat32});
  problem.rounding = {.scale = scale.matrix(),
                      .from = size_of(a.dtype()) == 1 ? kBFloat16 : a.dtype()};
  return problem;
}

GemmProblem validate(const GroupedGemmArguments& arguments, Purpose purpose) {
  Call call("a", arguments.a, purpose);
  const Argument& a = call.first();
  const Argument out = call.output("out", arguments.out);
  const WeightsArgument weights(call, kWeightNames, arguments.b, arguments.packed_b);
  const Argument& b = weights.tensor();
  const Argument offsets = call.input("offsets", arguments.offsets);
  if (a.rank() != 3 || a.size(0) != 1) a.require_rank(2, "[T,K]");
  b.require_rank(3, arguments.packed_b ? "[G,N,K]" : "[G,K,N]");
  GemmProblem problem = describe(a, weights, out);
  problem.grouped = true;
  problem.batch = b.size(0);

  if (out.rank() == 3) {
    out.require_shape({1, problem.rows, problem.columns}, "[1,T,N]");
  } else {
    out.require_shape({problem.rows, problem.columns}, "[T,N]");
  }
  offsets.require_shape({problem.batch}, "[G]");
  problem.offsets = offsets.indices();
  if (arguments.bias) {
    const Argument bias = call.input("bias", *arguments.bias);
    bias.require_shape({problem.batch, problem.columns}, "[G,N]");
    problem.bias = addend(problem, bias);
    std::swap(problem.bias.batch, problem.bias.row);
  }
  add_scales(problem, call, arguments.a_scale, arguments.b_scale, 1);
  if (problem.batch > 0) return problem;
  // With no groups every row is zeros, as it is in a GEMM with K = 0.
  return {.rows = problem.rows,
          .columns = problem.columns,
          .a = problem.a,
          .b = problem.b,
          .out = problem.out};
}

void check_index_values(const GemmProblem& problem, DeviceScope& scope) {
  if (!problem.grouped || !scope.checks_indices()) return;
  Boundaries groups = problem.groups();
  groups.values = scope.on_host(problem.offsets, problem.batch);
  groups.check("offsets", "a");
}

}  // namespace tilewright
