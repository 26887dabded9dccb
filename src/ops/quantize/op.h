// Rounds to fp8, with one scale for each scale block: a rectangle of values.
#pragma once

#include <cstdint>
#include <tuple>

#include "core/declaration.h"
#include "ops/quantize/problem.h"
#include "ops/rms_norm/pass.h"
#include "tilewright/gemm.h"

namespace tilewright {

template <>
struct Op<QuantizeArguments> {
  static constexpr const char* kName = "quantize";
  static constexpr auto kCall = quantize;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "x", a.x);
    visit(kInput, "block", std::tie(a.block_rows, a.block_columns));
    visit(kInput, "dtype", a.out.dtype);
    visit(kInput, "norm_weight", a.norm_weight);
    visit(kInput, "norm_eps", a.norm_eps);
    visit(kInput, "norm_offset", a.norm_offset);
    visit(kOutput, "out", a.out, [&] { return OutputLayout(a.out.dtype, a.x); });
    visit(kOutput, "scale", a.scale, [&] {
      OutputLayout scale(DType::kFloat32, a.x);
      scale.order = nullptr;
      if (scale.rank >= 2) {
        scale.shape[scale.rank - 2].per = a.block_rows;
        scale.shape[scale.rank - 1].per = a.block_columns;
      }
      return scale;
    });
  }
};

QuantizeProblem validate(const QuantizeArguments& arguments, Purpose purpose = Purpose::kRun);

struct NormThenRounding {
  NormThenRounding(const QuantizeProblem& problem, std::uintptr_t base)
      : pass(problem.norm, problem.x, problem.batch, problem.rows, problem.columns, base),
        rest(problem) {
    rest.x = pass.problem().out;
    rest.norm = {};
  }

  NormPass pass;
  QuantizeProblem rest;
};

namespace reference {
void run(const QuantizeProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<QuantizeProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<QuantizeProblem>& list);
}

template <>
inline constexpr Backends<QuantizeProblem> kBackends<QuantizeProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const QuantizeProblem& p) {
  return p.batch == 0 || p.rows == 0 || p.columns == 0;
}

}  // namespace tilewright
