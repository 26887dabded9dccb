// The operators of sparse attention for any GPU.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "cuda/pdl.cuh"
#include "cuda/tile/vector_rows.h"
#include "ops/sparse_attention/op.h"
#include "ops/sparse_attention/portable/combine_kernel.cuh"
#include "ops/sparse_attention/portable/fma_kernel.cuh"
#include "ops/sparse_attention/portable/mma_kernel.cuh"

namespace tilewright::cuda {
namespace sparse {
namespace {

struct Kernel {
  void (*function)(Params);
  int shared_bytes;
  int most_ctas_per_sm;
};

/// Shares out the work, and runs a main loop and then, under split-KV, the combine.
class SplitKvOperator : public Operator<SparseAttentionProblem> {
 public:
  SplitKvOperator(std::string name, int rows, int stages)
      : Operator({.name = "portable." + std::move(name),
                  .backend = Backend::kPortable,
                  .tile_rows = rows,
                  .tile_columns = kBlockKeys,
                  .stages = stages}) {}

  [[nodiscard]] std::string_view refusal(const SparseAttentionProblem& problem,
                                         const Target& target) const final {
    return target.sm < 80 ? "needs a GPU of compute capability 8.0 or later" : objection(problem);
  }

  /// In proportion to the queries, so a choice never depends on the batch.
  [[nodiscard]] double cost(const SparseAttentionProblem& problem,
                            const Target& target) const final {
    return head_tiles(problem) * nanoseconds_per_key() * (problem.width() + 1.0) * problem.queries /
           (1e3 * target.processors);
  }

  [[nodiscard]] std::size_t workspace_size(const SparseAttentionProblem& problem,
                                           const Target& target) const final {
    const int splits = splits_of(problem, target);
    if (splits == 1) return 0;
    return std::size_t(splits) * problem.queries * problem.heads *
           ((pitch_of(problem) * sizeof(float)) + sizeof(Denominator));
  }

  void run(const SparseAttentionProblem& problem, const Launch& launch) const final {
    const int splits = splits_of(problem, launch.target);
    const std::int64_t rows = std::int64_t{problem.queries} * problem.heads;
    Params params{.problem = problem,
                  .scale = static_cast<float>(problem.scale),
                  .head_tiles = Divisor(head_tiles(problem)),
                  .splits = Divisor(splits),
                  .has_aligned_pages = std::ranges::all_of(problem.lists,
                                                           [](const KeyLists& lists) {
                                                             return lists.cache.is_aligned_to(16) ||
                                                                    lists.width == 0;
                                                           }),
                  .results = problem.out};
    if (splits > 1) {
      const std::int64_t pitch = pitch_of(problem);
      params.results = {.data = launch.workspace,
                        .batch = rows * pitch,
                        .head = pitch,
                        .row = problem.heads * pitch};
      params.denominators = reinterpret_cast<Denominator*>(static_cast<float*>(launch.workspace) +
                                                           (splits * rows * pitch));
    }

    const Kernel kernel = kernel_for(problem);
    LaunchShape shape = grid_of(problem.queries * head_tiles(problem) * splits, kThreads);
    shape.shared_bytes = kernel.shared_bytes;
    launch_with_pdl(kernel.function, shape, launch, params);
    if (splits > 1) launch_with_pdl(combine_kernel, grid_of(rows, kCombineThreads), launch, params);
  }

 private:
  [[nodiscard]] virtual std::string_view objection(const SparseAttentionProblem& problem) const = 0;
  [[nodiscard]] virtual Kernel kernel_for(const SparseAttentionProblem& problem) const = 0;
  /// For one tile on one SM. Only the order among operators matters.
  [[nodiscard]] virtual int nanoseconds_per_key() const = 0;

  static int pitch_of(const SparseAttentionProblem& problem) {
    return round_up(problem.value_dim, kChunkSize);
  }

  [[nodiscard]] int head_tiles(const SparseAttentionProblem& problem) const {
    return ceil_div(problem.heads, info().tile_rows);
  }

  [[nodiscard]] int splits_of(const SparseAttentionProblem& problem, const Target& target) const {
    constexpr int kReserved = 1024;  // Of shared memory, for each CTA.
    const Kernel kernel = kernel_for(problem);
    const int fitting = (target.shared_memory + kReserved) / (kernel.shared_bytes + kReserved);
    return splits_for(problem, problem.queries * head_tiles(problem),
                      target.processors * clamp(fitting, 1, kernel.most_ctas_per_sm));
  }
};

constexpr int kLeastSharedMemory = 99 * 1024;  ///< That of sm_86.

template <int Rows>
class MmaOperator final : public SplitKvOperator {
 public:
  MmaOperator() : SplitKvOperator("sparse_mma_" + std::to_string(Rows), Rows, 2) {}

 private:
  [[nodiscard]] std::string_view objection(const SparseAttentionProblem& problem) const override {
    const Strided& q = problem.q;
    if (q.dtype == DType::kFloat32) return "takes no fp32";
    if (problem.layout() == CacheLayout::kIndexer) return "takes no cache of the indexer's layout";
    const auto is_aligned = [](const KeyLists& lists) {
      return lists.width == 0 || lists.cache.is_aligned_to(lists.cache.is_plain() ? 16 : 8);
    };
    const bool fits = problem.dim % kChunkSize == 0 &&
                      has_vector_rows(q.data, q.column, {q.head, q.row}) &&
                      is_aligned(problem.lists[0]) && is_aligned(problem.lists[1]);
    return fits ? "" : "needs contiguous, aligned rows in q and the caches";
  }

  template <CacheLayout Layout>
  static Kernel kernel_for(DType dtype) {
    static_assert(sizeof(MmaStorage<Rows, Layout>) <= kLeastSharedMemory);
    return {dtype == DType::kFloat16 ? mma_kernel<Half, Rows, Layout>
                                     : mma_kernel<BFloat16, Rows, Layout>,
            sizeof(MmaStorage<Rows, Layout>), most_ctas_per_sm(Rows)};
  }

  [[nodiscard]] Kernel kernel_for(const SparseAttentionProblem& problem) const override {
    if (problem.layout() == CacheLayout::kV32)
      return kernel_for<CacheLayout::kV32>(problem.q.dtype);
    if (problem.layout() == CacheLayout::kV4) return kernel_for<CacheLayout::kV4>(problem.q.dtype);
    return kernel_for<CacheLayout::kPlain>(problem.q.dtype);
  }

  [[nodiscard]] int nanoseconds_per_key() const override { return 16 + Rows; }
};

class FmaOperator final : public SplitKvOperator {
 public:
  FmaOperator() : SplitKvOperator("sparse_fma", kFmaRows, 1) {}

 private:
  [[nodiscard]] std::string_view objection(
      const SparseAttentionProblem& /*problem*/) const override {
    return {};
  }
  [[nodiscard]] Kernel kernel_for(const SparseAttentionProblem& /*problem*/) const override {
    static_assert(sizeof(FmaStorage) <= kLeastSharedMemory);
    return {fma_kernel, sizeof(FmaStorage), 2};
  }
  [[nodiscard]] int nanoseconds_per_key() const override { return 1000; }
};

}  // namespace
}  // namespace sparse

void add_portable_operators(OperatorList<SparseAttentionProblem>& list) {
  list.push_back(std::make_unique<sparse::MmaOperator<32>>());
  list.push_back(std::make_unique<sparse::MmaOperator<16>>());
  list.push_back(std::make_unique<sparse::FmaOperator>());
}

}  // namespace tilewright::cuda
