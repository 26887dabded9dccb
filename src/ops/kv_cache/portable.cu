// Writes new keys and values into a paged cache on a GPU, scaling and converting them on the way.
#include <cstdint>
#include <memory>

#include "cuda/runtime.h"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/kv_cache/op.h"
#include "ops/kv_cache/problem.h"

namespace tilewright::cuda {
namespace {

struct CacheWriteParams {
  CacheWriteProblem problem;
  RowWalk walk;
};

/// A row is one head of one token, in both K and V.
template <class Element>
__global__ void __launch_bounds__(RowWalk::kThreads)
    write_kv_cache_kernel(const __grid_constant__ CacheWriteParams params) {
  const CacheWriteProblem& problem = params.problem;
  params.walk.for_each_row([&](std::int64_t index) {
    const auto token = static_cast<int>(index / problem.kv_heads);
    const auto head = static_cast<int>(index % problem.kv_heads);
    const std::int64_t slot = problem.slot(token);
    if (slot < 0) return;

    params.walk.for_each_chunk(max(problem.dim, problem.value_dim), [&](std::int64_t column) {
      const auto read = [&](const Strided& tensor, int width) {
        return Chunk<Element>::load(tensor, tensor.offset(0, head, token, column),
                                    static_cast<int>(width - column));
      };
      const auto write = [&](const Chunk<Element>& chunk, const HeadScale& scale,
                             const Strided& cache, int width) {
        float values[kChunkSize];
        chunk.to(values);
        if (const float divisor = scale.at(0, head); divisor != 1.0F) {
          TW_UNROLL for (float& value : values) value = problem.scaled(value, divisor);
        }
        store_floats(values, cache,
                     cache.offset(slot / problem.page_size, head, slot % problem.page_size, column),
                     static_cast<int>(width - column));
      };
      const Chunk<Element> k = read(problem.k, problem.dim);
      const Chunk<Element> v = read(problem.v, problem.value_dim);
      write(k, problem.k_scale, problem.k_cache, problem.dim);
      write(v, problem.v_scale, problem.v_cache, problem.value_dim);
    });
  });
}

class CacheWriteOperator final : public RowOperator<CacheWriteProblem> {
 public:
  CacheWriteOperator()
      : RowOperator({.name = "portable.write_kv_cache", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const CacheWriteProblem& problem,
                            const Target& /*target*/) const override {
    return microseconds_to_move(static_cast<double>(problem.tokens) * problem.kv_heads *
                                (problem.dim + problem.value_dim) *
                                (size_of(problem.k.dtype) + size_of(problem.k_cache.dtype)));
  }

  void run(const CacheWriteProblem& problem, const Launch& launch) const override {
    const CacheWriteParams params{.problem = problem,
                                  .walk = RowWalk(std::int64_t{problem.tokens} * problem.kv_heads,
                                                  max(problem.dim, problem.value_dim))};
    auto* kernel = write_kv_cache_kernel<float>;
    if (problem.k.dtype == DType::kFloat16) kernel = write_kv_cache_kernel<Half>;
    if (problem.k.dtype == DType::kBFloat16) kernel = write_kv_cache_kernel<BFloat16>;
    launch_kernel(kernel, params.walk.shape(), launch, params);
  }
};

}  // namespace

void add_portable_operators(OperatorList<CacheWriteProblem>& list) {
  list.push_back(std::make_unique<CacheWriteOperator>());
}

}  // namespace tilewright::cuda
