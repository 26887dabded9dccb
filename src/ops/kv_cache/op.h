// Stores new keys and values in a paged cache.
#pragma once

#include "core/declaration.h"
#include "ops/kv_cache/problem.h"
#include "tilewright/attention.h"

namespace tilewright {

class DeviceScope;

template <>
struct Op<WriteKvCacheArguments> {
  static constexpr const char* kName = "write_kv_cache";
  static constexpr auto kCall = write_kv_cache;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "k", a.k);
    visit(kInput, "v", a.v);
    visit(kWritten, "k_cache", a.k_cache);
    visit(kWritten, "v_cache", a.v_cache);
    visit(kInput, "slots", a.slots);
    visit(kInput, "k_scale", a.k_scale);
    visit(kInput, "v_scale", a.v_scale);
  }
};

CacheWriteProblem validate(const WriteKvCacheArguments& arguments, Purpose purpose = Purpose::kRun);

void check_index_values(const CacheWriteProblem& problem, DeviceScope& scope);

namespace reference {
void run(const CacheWriteProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<CacheWriteProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<CacheWriteProblem>& list);
}

template <>
inline constexpr Backends<CacheWriteProblem> kBackends<CacheWriteProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const CacheWriteProblem& p) {
  return p.tokens == 0 || p.kv_heads == 0 || p.pages == 0;
}

}  // namespace tilewright
