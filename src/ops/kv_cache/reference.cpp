// The definition of a write to a paged cache.
#include <cstdint>

#include "core/floats.h"
#include "ops/kv_cache/op.h"

namespace tilewright::reference {

void run(const CacheWriteProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) {
    const std::int64_t slot = problem.slot(token);
    if (slot < 0) continue;
    const auto write = [&](const Strided& source, const Strided& cache, const HeadScale& scale,
                           int dim) {
      for (int head = 0; head < problem.kv_heads; ++head) {
        for (int d = 0; d < dim; ++d) {
          host::store(cache,
                      cache.offset(slot / problem.page_size, head, slot % problem.page_size, d),
                      host::load(source, source.offset(0, head, token, d)) / scale.at(0, head));
        }
      }
    };
    write(problem.k, problem.k_cache, problem.k_scale, problem.dim);
    write(problem.v, problem.v_cache, problem.v_scale, problem.value_dim);
  }
}

}  // namespace tilewright::reference
