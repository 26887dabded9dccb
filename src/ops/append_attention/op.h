// Attention for new tokens. Any problem can run in two steps (steps.h), and a kernel that fuses
// them competes on cost.
#pragma once

#include "core/declaration.h"
#include "dispatch/tuned_choices.h"
#include "ops/append_attention/problem.h"
#include "ops/attention/op.h"
#include "tilewright/append_attention.h"

namespace tilewright {

template <>
struct Op<AppendAttentionArguments> {
  static constexpr const char* kName = "append_attention";
  static constexpr auto kCall = append_attention;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "k", a.k);
    visit(kInput, "v", a.v);
    visit(kWritten, "k_cache", a.k_cache);
    visit(kWritten, "v_cache", a.v_cache);
    visit(kInput, "cu_seqlens_q", a.cu_seqlens_q);
    visit(kInput, "kv_lens", a.kv_lens);
    visit(kInput, "block_table", a.block_table);
    visit(kInput, "positions", a.positions);
    visit(kInput, "cos_sin", a.cos_sin);
    visit(kInput, "interleaved", a.interleaved);
    visit(kInput, "q_norm", a.q_norm);
    visit(kInput, "k_norm", a.k_norm);
    visit(kInput, "norm_eps", a.norm_eps);
    visit(kInput, "norm_offset", a.norm_offset);
    visit(kInput, "k_scale", a.k_scale);
    visit(kInput, "v_scale", a.v_scale);
    attention_fields(a, a.v_cache, "v_cache", visit);
  }
};

AppendAttentionProblem validate(const AppendAttentionArguments& arguments,
                                Purpose purpose = Purpose::kRun);

void check_index_values(const AppendAttentionProblem& problem, DeviceScope& scope);
AppendAttentionProblem with_a_row(AppendAttentionProblem problem);
AppendAttentionProblem priced_as(AppendAttentionProblem problem);

const Operator<AppendAttentionProblem>*& recent_choice(const AppendAttentionProblem& problem,
                                                       const Target& target);

/// Where two steps are cheapest, the second follows paged attention's tuning.
template <>
const Operator<AppendAttentionProblem>* tune::tuned_choice(const AppendAttentionProblem& problem,
                                                           Device device, const Target& target);

/// For each of attention's operators, one of the same name that runs the append step before it.
template <Device::Kind kKind>
void add_two_step_operators(OperatorList<AppendAttentionProblem>& list);

namespace reference {
void run(const AppendAttentionProblem& problem);
}
namespace cuda {
void add_hopper_operators(OperatorList<AppendAttentionProblem>& list);
}

template <>
inline constexpr Backends<AppendAttentionProblem> kBackends<AppendAttentionProblem>{
    .reference = reference::run,
    .cpu = add_two_step_operators<Device::Kind::kCpu>,
    .portable = add_two_step_operators<Device::Kind::kCuda>,
    .hopper = cuda::add_hopper_operators,
};

inline bool has_empty_output(const AppendAttentionProblem& p) {
  return has_empty_output(p.attention);
}

}  // namespace tilewright
