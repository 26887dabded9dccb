// Stores new keys in a cache of sparse attention or of its indexer.
#pragma once

#include "core/declaration.h"
#include "ops/sparse_cache/argument.h"
#include "ops/sparse_cache/problem.h"
#include "tilewright/sparse.h"

namespace tilewright {

class DeviceScope;

template <>
struct Op<WriteSparseCacheArguments> {
  static constexpr const char* kName = "write_sparse_cache";
  static constexpr auto kCall = write_sparse_cache;
  static constexpr bool kTakesBytes = true;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "kv", a.kv);
    visit(kWritten, "cache", a.cache);
    visit(kInput, "slots", a.slots);
    visit(kInput, "layout", a.layout);
  }
};

SparseWriteProblem validate(const WriteSparseCacheArguments& arguments,
                            Purpose purpose = Purpose::kRun);

void check_index_values(const SparseWriteProblem& problem, DeviceScope& scope);

namespace reference {
void run(const SparseWriteProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<SparseWriteProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<SparseWriteProblem>& list);
}

template <>
inline constexpr Backends<SparseWriteProblem> kBackends<SparseWriteProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const SparseWriteProblem& p) {
  return p.tokens == 0 || p.cache.pages == 0;
}

}  // namespace tilewright
