// Rotary position embedding (RoPE) of queries and keys, in place.
#pragma once

#include "core/declaration.h"
#include "ops/rope/problem.h"
#include "tilewright/rope.h"

namespace tilewright {

class DeviceScope;

template <>
struct Op<RopeArguments> {
  static constexpr const char* kName = "rope";
  static constexpr auto kCall = rope;

  static void fields(auto& a, auto&& visit) {
    visit(kWritten, "q", a.q);
    visit(kWritten, "k", a.k);
    visit(kInput, "positions", a.positions);
    visit(kInput, "cos_sin", a.cos_sin);
    visit(kInput, "interleaved", a.interleaved);
    visit(kInput, "offset", a.offset);
  }
};

RopeProblem validate(const RopeArguments& arguments, Purpose purpose = Purpose::kRun);

void check_index_values(const RopeProblem& problem, DeviceScope& scope);

namespace reference {
void run(const RopeProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<RopeProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<RopeProblem>& list);
}

template <>
inline constexpr Backends<RopeProblem> kBackends<RopeProblem>{reference::run, cpu::add_operators,
                                                              cuda::add_portable_operators};

inline bool has_empty_output(const RopeProblem& p) {
  return p.tokens == 0 || p.heads() == 0 || p.pairs == 0;
}

}  // namespace tilewright
