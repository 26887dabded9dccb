// RMS normalisation, with an optional residual that is updated in place.
#pragma once

#include "core/declaration.h"
#include "ops/rms_norm/problem.h"
#include "tilewright/rms_norm.h"

namespace tilewright {

template <>
struct Op<RmsNormArguments> {
  static constexpr const char* kName = "rms_norm";
  static constexpr auto kCall = rms_norm;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "x", a.x);
    visit(kInput, "weight", a.weight);
    visit(kInput, "eps", a.eps);
    visit(kWritten, "residual", a.residual);
    visit(kInput, "weight_offset", a.weight_offset);
    visit(kOutput, "out", a.out, [&] { return OutputLayout(a.x.dtype, a.x); });
  }
};

RmsNormProblem validate(const RmsNormArguments& arguments, Purpose purpose = Purpose::kRun);

namespace reference {
void run(const RmsNormProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<RmsNormProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<RmsNormProblem>& list);
}

template <>
inline constexpr Backends<RmsNormProblem> kBackends<RmsNormProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const RmsNormProblem& p) {
  return p.batch == 0 || p.rows == 0 || p.columns == 0;
}

}  // namespace tilewright
