// An expert layer. It runs as four steps, gather, two GEMMs and combine, unless one of Hopper's
// operators takes it whole. routed_moe puts a norm and a routing before it.
#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <vector>

#include "core/declaration.h"
#include "dispatch/tuned_choices.h"
#include "ops/gemm/op.h"
#include "ops/moe/problem.h"
#include "ops/quantize/op.h"
#include "ops/route/op.h"
#include "tilewright/gemm.h"
#include "tilewright/operators.h"
#include "tilewright/routed_moe.h"

namespace tilewright {

template <>
struct Op<MoeArguments> {
  static constexpr const char* kName = "moe";
  static constexpr auto kCall = moe;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "x", a.x);
    visit(kInput, "w_gate_up", std::tie(a.w_gate_up, a.packed_gate_up));
    visit(kInput, "w_down", std::tie(a.w_down, a.packed_down));
    visit(kInput, "expert_ids", a.expert_ids);
    visit(kInput, "expert_weights", a.expert_weights);
    shared_fields(a, visit);
  }

  /// Those that routed_moe has too.
  static void shared_fields(auto& a, auto&& visit) {
    visit(kInput, "gate_up_bias", a.gate_up_bias);
    visit(kInput, "down_bias", a.down_bias);
    visit(kInput, "gate_up_scale", a.gate_up_scale);
    visit(kInput, "down_scale", a.down_scale);
    visit(kInput, "activation", a.options.activation);
    visit(kInput, "interleaved", a.options.interleaved);
    visit(kInput, "limit", a.options.limit);
    visit(kInput, "silu_alpha", a.options.silu_alpha);
    visit(kInput, "up_offset", a.options.up_offset);
    visit(kInput, "weight_only", a.options.weight_only);
    visit(kInput, "out_dtype", OutputType{});
    visit(kOutput, "out", a.out, [&] { return OutputLayout(a.x.dtype, a.x); });
  }
};

template <>
struct Op<RoutedMoeArguments> {
  static constexpr const char* kName = "routed_moe";
  static constexpr auto kCall = routed_moe;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "x", a.x);
    visit(kInput, "logits", a.logits);
    visit(kInput, "w_gate_up", std::tie(a.w_gate_up, a.packed_gate_up));
    visit(kInput, "w_down", std::tie(a.w_down, a.packed_down));
    visit(kInput, "top_k", a.top_k);
    visit(kInput, "scoring", a.scoring);
    visit(kInput, "renormalize", a.renormalize);
    visit(kInput, "routing_bias", a.routing_bias);
    visit(kInput, "groups", a.groups);
    visit(kInput, "top_groups", a.top_groups);
    visit(kInput, "routing_scale", a.routing_scale);
    visit(kInput, "norm_weight", a.norm_weight);
    visit(kInput, "norm_eps", a.norm_eps);
    visit(kInput, "norm_offset", a.norm_offset);
    visit(kInput, "residual", a.residual);
    Op<MoeArguments>::shared_fields(a, visit);
  }
};

MoeProblem validate(const MoeArguments& arguments, Purpose purpose = Purpose::kRun);
RoutedMoeProblem validate(const RoutedMoeArguments& arguments, Purpose purpose = Purpose::kRun);

const Operator<RoutedMoeProblem>*& recent_choice(const RoutedMoeProblem& problem,
                                                 const Target& target);

/// The steps of a back end that has never run, once it has won both GEMMs. Other winners need no
/// such help, as the steps that a call chooses follow them.
template <>
const Operator<RoutedMoeProblem>* tune::tuned_choice(const RoutedMoeProblem& problem, Device device,
                                                     const Target& target);

// moe has no operators of its own, so it answers dispatch/discovery.h from its GEMMs'.
struct Setting;
std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting);
std::vector<std::string> list_refusals(const MoeProblem& problem, const Setting& setting);
std::size_t workspace_bytes(const MoeProblem& problem, const Setting& setting);

namespace reference {
void run(const GatherProblem& problem);
void run(const CombineProblem& problem);
void run(const RoutedMoeProblem& problem);
}  // namespace reference
namespace cpu {
void add_operators(OperatorList<GatherProblem>& list);
void add_operators(OperatorList<CombineProblem>& list);
void add_operators(OperatorList<RoutedMoeProblem>& list);
}  // namespace cpu
namespace cuda {
void add_portable_operators(OperatorList<GatherProblem>& list);
void add_portable_operators(OperatorList<CombineProblem>& list);
void add_portable_operators(OperatorList<RoutedMoeProblem>& list);
void add_hopper_operators(OperatorList<RoutedMoeProblem>& list);
void add_blackwell_operators(OperatorList<RoutedMoeProblem>& list);
// These two run a whole layer, and also take the choices that `moe` is given.
void add_fused_operator(OperatorList<RoutedMoeProblem>& list);
void add_few_tokens_operator(OperatorList<RoutedMoeProblem>& list);
}  // namespace cuda

template <>
inline constexpr Backends<GatherProblem> kBackends<GatherProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

template <>
inline constexpr Backends<CombineProblem> kBackends<CombineProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

template <>
inline constexpr Backends<RoutedMoeProblem> kBackends<RoutedMoeProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators, cuda::add_hopper_operators,
    cuda::add_blackwell_operators};

inline bool has_empty_output(const GatherProblem& p) {
  return p.tokens == 0 || p.top_k == 0 || p.hidden == 0;
}

inline bool has_empty_output(const CombineProblem& p) { return p.tokens == 0 || p.hidden == 0; }

inline bool has_empty_output(const RoutedMoeProblem& p) {
  return has_empty_output(p.layer.combine);
}

}  // namespace tilewright
