// Dense, packed and paged attention: three calls, and one problem for the kernels.
#pragma once

#include "core/declaration.h"
#include "core/reject.h"
#include "ops/attention/problem.h"
#include "tilewright/attention.h"

namespace tilewright {

class DeviceScope;

void scale_fields(auto& a, auto&& visit) {
  visit(kInput, "q_scale", a.q_scale);
  visit(kInput, "k_scale", a.k_scale);
  visit(kInput, "v_scale", a.v_scale);
}

/// What follows each call's own inputs. `v` is its values.
void attention_fields(auto& a, const TensorView& v, const char* v_name, auto&& visit) {
  visit(kInput, "causal", a.options.causal);
  visit(kInput, "scale", a.options.scale);
  visit(kInput, "window", a.options.window);
  visit(kInput, "softcap", a.options.softcap);
  visit(kInput, "sinks", a.options.sinks);
  visit(kInput, "alibi_slopes", a.options.alibi_slopes);
  visit(kInput, "batch_invariant", a.options.batch_invariant);
  visit(kOutput, "out", a.out, [&] {
    if (a.q.rank == 0 || v.rank == 0) {
      reject(a.q.rank == 0 ? "q" : v_name, " has no dimensions, but needs 3 or 4");
    }
    OutputLayout out(widened(a.q.dtype), a.q);
    out.shape[out.rank - 1] = {&v, v.rank - 1};
    return out;
  });
  visit(kOutput, "lse", a.lse, [&] {
    if (a.q.rank == 4) return OutputLayout(DType::kFloat32, {{&a.q, 0}, {&a.q, 1}, {&a.q, 2}});
    return a.q.rank == 3 ? OutputLayout(DType::kFloat32, {{&a.q, 1}, {&a.q, 0}})
                         : OutputLayout(DType::kFloat32, a.q);
  });
}

template <>
struct Op<AttentionArguments> {
  static constexpr const char* kName = "attention";
  static constexpr auto kCall = attention;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "k", a.k);
    visit(kInput, "v", a.v);
    visit(kInput, "mask", a.mask);
    scale_fields(a, visit);
    attention_fields(a, a.v, "v", visit);
  }
};

template <>
struct Op<VarlenAttentionArguments> {
  static constexpr const char* kName = "varlen_attention";
  static constexpr auto kCall = varlen_attention;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "k", a.k);
    visit(kInput, "v", a.v);
    visit(kInput, "cu_seqlens_q", a.cu_seqlens_q);
    visit(kInput, "cu_seqlens_k", a.cu_seqlens_k);
    scale_fields(a, visit);
    attention_fields(a, a.v, "v", visit);
  }
};

template <>
struct Op<PagedAttentionArguments> {
  static constexpr const char* kName = "paged_attention";
  static constexpr auto kCall = paged_attention;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "k_cache", a.k_cache);
    visit(kInput, "v_cache", a.v_cache);
    visit(kInput, "cu_seqlens_q", a.cu_seqlens_q);
    visit(kInput, "kv_lens", a.kv_lens);
    visit(kInput, "block_table", a.block_table);
    scale_fields(a, visit);
    visit(kInput, "out_scale", a.out_scale);
    visit(kInput, "tree_mask", a.tree_mask);
    attention_fields(a, a.v_cache, "v_cache", visit);
  }
};

AttentionProblem validate(const AttentionArguments& arguments, Purpose purpose = Purpose::kRun);
AttentionProblem validate(const VarlenAttentionArguments& arguments,
                          Purpose purpose = Purpose::kRun);
AttentionProblem validate(const PagedAttentionArguments& arguments,
                          Purpose purpose = Purpose::kRun);

void check_index_values(const AttentionProblem& problem, DeviceScope& scope);
AttentionProblem with_a_row(AttentionProblem problem);
AttentionProblem priced_as(AttentionProblem problem);

const Operator<AttentionProblem>*& recent_choice(const AttentionProblem& problem,
                                                 const Target& target);
TuningKey tuning_key(const AttentionProblem& problem, Device device);

namespace reference {
void run(const AttentionProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<AttentionProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<AttentionProblem>& list);
void add_hopper_operators(OperatorList<AttentionProblem>& list);
void add_blackwell_operators(OperatorList<AttentionProblem>& list);
}  // namespace cuda

template <>
inline constexpr Backends<AttentionProblem> kBackends<AttentionProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators, cuda::add_hopper_operators,
    cuda::add_blackwell_operators};

inline bool has_empty_output(const AttentionProblem& p) {
  const bool no_requests = p.layout == KvLayout::kDense && p.batch == 0;
  return no_requests || p.heads == 0 || p.q_rows == 0;
}

}  // namespace tilewright
