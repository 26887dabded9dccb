// Joins two attention results for the same queries over disjoint keys.
#pragma once

#include "core/declaration.h"
#include "ops/merge/problem.h"
#include "tilewright/attention.h"

namespace tilewright {

template <>
struct Op<MergeAttentionArguments> {
  static constexpr const char* kName = "merge_attention";
  static constexpr auto kCall = merge_attention;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "out_a", a.out_a);
    visit(kInput, "lse_a", a.lse_a);
    visit(kInput, "out_b", a.out_b);
    visit(kInput, "lse_b", a.lse_b);
    visit(kOutput, "out", a.out, [&] { return OutputLayout(a.out_a.dtype, a.out_a); });
    visit(kOutput, "lse", a.lse, [&] { return OutputLayout(a.lse_a.dtype, a.lse_a); });
  }
};

MergeProblem validate(const MergeAttentionArguments& arguments, Purpose purpose = Purpose::kRun);

namespace reference {
void run(const MergeProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<MergeProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<MergeProblem>& list);
}

template <>
inline constexpr Backends<MergeProblem> kBackends<MergeProblem>{reference::run, cpu::add_operators,
                                                                cuda::add_portable_operators};

inline bool has_empty_output(const MergeProblem& p) {
  return p.batch == 0 || p.heads == 0 || p.rows == 0;
}

}  // namespace tilewright
