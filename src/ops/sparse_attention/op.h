// Attention to the keys that each query lists.
#pragma once

#include <cstdint>

#include "core/declaration.h"
#include "ops/attention/problem.h"
#include "ops/sparse_attention/problem.h"
#include "ops/sparse_cache/argument.h"
#include "tilewright/sparse.h"

namespace tilewright {

class DeviceScope;

template <>
struct Op<SparseAttentionArguments> {
  static constexpr const char* kName = "sparse_attention";
  static constexpr auto kCall = sparse_attention;
  static constexpr bool kTakesBytes = true;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "cache", a.cache);
    visit(kInput, "indices", a.indices);
    visit(kInput, "layout", a.layout);
    visit(kInput, "value_dim", a.value_dim);
    visit(kInput, "lengths", a.lengths);
    visit(kInput, "extra_cache", a.extra_cache);
    visit(kInput, "extra_indices", a.extra_indices);
    visit(kInput, "extra_lengths", a.extra_lengths);
    visit(kInput, "scale", a.scale);
    visit(kInput, "sinks", a.sinks);
    visit(kInput, "batch_invariant", a.batch_invariant);
    visit(kOutput, "out", a.out, [&] {
      OutputLayout out(widened(a.q.dtype), a.q);
      const std::int64_t wanted = a.value_dim.value_or(a.q.shape[2]);
      out.shape[2] = {.count = clamp<std::int64_t>(wanted, 0, kMaxValueDim)};
      return out;
    });
    const auto by_row = [&] {
      return a.q.rank == 3 ? OutputLayout(DType::kFloat32, {{&a.q, 1}, {&a.q, 0}})
                           : OutputLayout(DType::kFloat32, a.q);
    };
    visit(kOutput, "lse", a.lse, by_row);
    visit(kOutput, "max_logits", a.max_logits, by_row);
  }
};

SparseAttentionProblem validate(const SparseAttentionArguments& arguments,
                                Purpose purpose = Purpose::kRun);

void check_index_values(const SparseAttentionProblem& problem, DeviceScope& scope);

namespace reference {
void run(const SparseAttentionProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<SparseAttentionProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<SparseAttentionProblem>& list);
void add_hopper_operators(OperatorList<SparseAttentionProblem>& list);
}  // namespace cuda

template <>
inline constexpr Backends<SparseAttentionProblem> kBackends<SparseAttentionProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators, cuda::add_hopper_operators};

inline bool has_empty_output(const SparseAttentionProblem& p) {
  return p.queries == 0 || p.heads == 0;
}

inline SparseAttentionProblem with_a_row(SparseAttentionProblem problem) {
  problem.queries = 1;
  return problem;
}

}  // namespace tilewright
