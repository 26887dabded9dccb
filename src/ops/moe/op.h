// An expert layer. It runs as five steps: gather, GEMM, quantize, GEMM and combine.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/declaration.h"
#include "ops/gemm/op.h"
#include "ops/moe/problem.h"
#include "ops/quantize/op.h"
#include "tilewright/gemm.h"
#include "tilewright/operators.h"

namespace tilewright {

template <>
struct Op<MoeArguments> {
  static constexpr const char* kName = "moe";
  static constexpr auto kCall = moe;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "x", a.x);
    visit(kInput, "w_gate_up", a.w_gate_up);
    visit(kInput, "w_down", a.w_down);
    visit(kInput, "expert_ids", a.expert_ids);
    visit(kInput, "expert_weights", a.expert_weights);
    visit(kInput, "gate_up_bias", a.gate_up_bias);
    visit(kInput, "down_bias", a.down_bias);
    visit(kInput, "gate_up_scale", a.gate_up_scale);
    visit(kInput, "down_scale", a.down_scale);
    visit(kInput, "activation", a.options.activation);
    visit(kInput, "interleaved", a.options.interleaved);
    visit(kInput, "limit", a.options.limit);
    visit(kInput, "silu_alpha", a.options.silu_alpha);
    visit(kInput, "up_offset", a.options.up_offset);
    visit(kInput, "out_dtype", OutputType{});
    visit(kOutput, "out", a.out, [&] { return OutputLayout(a.x.dtype, a.x); });
  }
};

MoeProblem validate(const MoeArguments& arguments, Purpose purpose = Purpose::kRun);

// The layer has no operators of its own, so it answers dispatch/discovery.h from its GEMMs'.
struct Setting;
std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting);
std::vector<std::string> list_refusals(const MoeProblem& problem, const Setting& setting);
std::size_t workspace_bytes(const MoeProblem& problem, const Setting& setting);

namespace reference {
void run(const GatherProblem& problem);
void run(const CombineProblem& problem);
}  // namespace reference
namespace cpu {
void add_operators(OperatorList<GatherProblem>& list);
void add_operators(OperatorList<CombineProblem>& list);
}  // namespace cpu
namespace cuda {
void add_portable_operators(OperatorList<GatherProblem>& list);
void add_portable_operators(OperatorList<CombineProblem>& list);
}  // namespace cuda

template <>
inline constexpr Backends<GatherProblem> kBackends<GatherProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

template <>
inline constexpr Backends<CombineProblem> kBackends<CombineProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const GatherProblem& p) {
  return p.tokens == 0 || p.top_k == 0 || p.hidden == 0;
}

inline bool has_empty_output(const CombineProblem& p) { return p.tokens == 0 || p.hidden == 0; }

}  // namespace tilewright
