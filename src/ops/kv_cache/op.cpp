#include "ops/kv_cache/op.h"

#include "dispatch/dispatch.h"
#include "core/check_indices.h"

namespace tilewright {

void write_kv_cache(const WriteKvCacheArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.k.device, context);
}

void check_index_values(const CacheWriteProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  CacheWriteProblem host = problem;
  host.slots = scope.on_host(problem.slots, problem.tokens);
  check_indices(host);
}

}  // namespace tilewright
