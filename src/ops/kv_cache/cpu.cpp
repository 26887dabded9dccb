// Stores new keys and values in a paged cache.
#include <omp.h>

#include <array>
#include <cstdint>

#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/attention/problem.h"
#include "ops/kv_cache/op.h"

namespace tilewright::cpu {
namespace {

void write_token(const CacheWriteProblem& problem, const Kernels& kernels, int token,
                 std::int64_t slot) {
  std::array<float, kMaxDim> line;
  const auto copy = [&](const Strided& source, const Strided& cache, const HeadScale& scale,
                        int dim) {
    for (int head = 0; head < problem.kv_heads; ++head) {
      kernels.read(row_of(source, source.offset(0, head, token), dim), line.data());
      if (const float divisor = scale.at(0, head); divisor != 1) {
        for (int d = 0; d < dim; ++d) line[d] = problem.scaled(line[d], divisor);
      }
      const std::int64_t offset =
          cache.offset(slot / problem.page_size, head, slot % problem.page_size);
      kernels.write(line.data(), row_of(cache, offset, dim));
    }
  };
  copy(problem.k, problem.k_cache, problem.k_scale, problem.dim);
  copy(problem.v, problem.v_cache, problem.v_scale, problem.value_dim);
}

/// Threads divide the slots, not the tokens, so the last of two tokens with one slot always wins.
void work(const CacheWriteProblem& problem, const Kernels& kernels, int thread, int threads) {
  for (int token = 0; token < problem.tokens; ++token) {
    const std::int64_t slot = problem.slot(token);
    if (slot >= 0 && slot % threads == thread) write_token(problem, kernels, token, slot);
  }
}

double steps(const CacheWriteProblem& problem) {
  return 1.0 * problem.tokens * problem.kv_heads * (problem.dim + problem.value_dim);
}

void compute(const CacheWriteProblem& problem, const Kernels& kernels, int threads) {
#pragma omp parallel num_threads(threads) default(none) shared(problem, kernels)
  work(problem, kernels, omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace

void add_operators(OperatorList<CacheWriteProblem>& list) {
  add_row_operators(list, steps, compute);
}

}  // namespace tilewright::cpu
