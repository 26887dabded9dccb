// DeepSeek's indexer: scores each query's visible keys, and lists the best.
#pragma once

#include <cstdint>

#include "core/declaration.h"
#include "ops/index_top_k/problem.h"
#include "ops/sparse_cache/argument.h"
#include "tilewright/sparse.h"

namespace tilewright {

class DeviceScope;

template <>
struct Op<IndexTopKArguments> {
  static constexpr const char* kName = "index_top_k";
  static constexpr auto kCall = index_top_k;
  static constexpr bool kTakesBytes = true;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "q", a.q);
    visit(kInput, "k_cache", a.k_cache);
    visit(kInput, "weights", a.weights);
    visit(kInput, "cu_seqlens_q", a.cu_seqlens_q);
    visit(kInput, "visible", a.visible);
    visit(kInput, "block_table", a.block_table);
    visit(kInput, "top_k", a.top_k);
    visit(kInput, "layout", a.layout);
    visit(kInput, "fast_accum", a.fast_accum);
    visit(kOutput, "positions", a.positions, [&] {
      if (a.q.rank != 3 || a.top_k > kMaxTopK) {
        return OutputLayout(DType::kInt32, {Extent{}, Extent{}});
      }
      return OutputLayout(DType::kInt32,
                          {{.tensor = &a.q}, {.count = max<std::int64_t>(a.top_k, 0)}});
    });
  }
};

IndexProblem validate(const IndexTopKArguments& arguments, Purpose purpose = Purpose::kRun);

void check_index_values(const IndexProblem& problem, DeviceScope& scope);

namespace reference {
void run(const IndexProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<IndexProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<IndexProblem>& list);
void add_hopper_operators(OperatorList<IndexProblem>& list);
}  // namespace cuda

template <>
inline constexpr Backends<IndexProblem> kBackends<IndexProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators, cuda::add_hopper_operators};

inline bool has_empty_output(const IndexProblem& p) { return p.queries == 0; }

inline IndexProblem with_a_row(IndexProblem problem) {
  problem.queries = 1;
  return problem;
}

}  // namespace tilewright
