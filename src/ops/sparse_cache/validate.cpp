// The rules for the arguments of write_sparse_cache.
#include <array>
#include <cstdint>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/sparse_cache/op.h"

namespace tilewright {

SparseWriteProblem validate(const WriteSparseCacheArguments& arguments, Purpose purpose) {
  using enum DType;
  Call call("kv", arguments.kv, purpose);
  const Argument& kv = call.first();
  const Argument cache = call.output("cache", arguments.cache);
  const Argument slots = call.input("slots", arguments.slots);
  kv.require_rank(2, "[T,D]");
  kv.require_type(kComputeTypes);
  slots.require_shape({kv.size(0)}, "[T]");

  const SparseWriteProblem problem{.tokens = kv.size(0),
                                   .kv = kv.matrix(),
                                   .cache = validate_key_cache(cache, arguments.layout, kv),
                                   .slots = slots.indices()};
  if (problem.cache.is_plain()) {
    cache.require_type(std::array{kFloat16, kBFloat16, kFloat32, kFloat8E4M3});
  }
  return problem;
}

void check_index_values(const SparseWriteProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  const Indices slots = scope.on_host(problem.slots, problem.tokens);
  for (int token = 0; token < problem.tokens; ++token) {
    if (const std::int64_t slot = slots.at(token); slot >= problem.cache.slots()) {
      reject("slots[", token, "] is ", slot, ", but must be less than the cache's ",
             problem.cache.slots(), " slots");
    }
  }
}

}  // namespace tilewright
