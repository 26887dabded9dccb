// Sparse attention on Hopper. To attention's kernel it is a dense problem with one KV head, in
// which each query is a request of its own. So tiles, split-KV, sinks and the combine are that
// kernel's.
#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "cuda/runtime.h"
#include "ops/attention/hopper/kernel.cuh"
#include "ops/attention/hopper/operator.h"
#include "ops/attention/hopper/schedule.h"
#include "ops/attention/schedule/combine.h"
#include "ops/sparse_attention/hopper/gatherer.cuh"
#include "ops/sparse_attention/op.h"

namespace tilewright::cuda {
namespace hopper {
namespace {

constexpr int kKeys = 64;

/// fp8 keys pass through the gatherer's registers, which the leader then lacks for Q.
template <CacheLayout Layout, int Cluster, bool IsPlain = Layout == CacheLayout::kPlain>
constexpr Config kConfigFor{
    .dim = sparse::columns_of(Layout),
    .value_dim = kMaxValueDim,
    .keys = kKeys,
    .cluster = Cluster,
    .held_columns = IsPlain ? 128 : 0,
    .staged_columns = 0,
    .transport = IsPlain ? Transport::kGathered : Transport::kGatheredFloat8,
    .values_in_keys = true,
    .second_producer_registers = IsPlain ? 40 : 80};

template <class Instance, CacheLayout Layout>
__global__ void __launch_bounds__(Instance::kConfig.threads(), 1)
    sparse_attention_kernel(const __grid_constant__ SparseParams params) {
  using Element = Instance::Element;
  attend<Instance::kConfig, Element>(params, [&]<Config C>(Storage<C>& storage) {
    Gatherer<C, Element, Layout>(params, storage).run();
  });
}

int second_start_of(const SparseAttentionProblem& problem) {
  return round_up(problem.lists[0].width, kKeys);
}

Strided by_request(Strided tensor) {
  tensor.batch = std::exchange(tensor.row, 0);
  return tensor;
}

AttentionProblem as_dense(const SparseAttentionProblem& problem) {
  return {.batch = problem.queries,
          .heads = problem.heads,
          .kv_heads = 1,
          .dim = problem.dim,
          .value_dim = problem.value_dim,
          .q_rows = 1,
          .kv_rows = second_start_of(problem) + problem.lists[1].width,
          .q = by_request(problem.q),
          .out = by_request(problem.out),
          .lse = by_request(problem.lse),
          .sinks = problem.sinks,
          .scale = problem.scale};
}

template <CacheLayout Layout, int Cluster>
class SparseOperator final : public Operator<SparseAttentionProblem> {
 public:
  explicit SparseOperator(const char* name)
      : Operator({.name = name,
                  .backend = Backend::kHopper,
                  .tile_rows = kConfig.rows(),
                  .tile_columns = kKeys,
                  .stages = kConfig.stages,
                  .cluster = Cluster}) {}

  [[nodiscard]] std::string_view refusal(const SparseAttentionProblem& problem,
                                         const Target& target) const override {
    if (target.sm != 90) return "it needs compute capability 9.0";
    if (problem.layout() != Layout) return "it is for another layout";
    if (size_of(problem.q.dtype) != 2) return "it takes float16 or bfloat16";
    if (problem.dim <= 256) return "it is for head dims over 256";
    if (problem.width() == 0) return "there are no keys";
    if (!folds_into_softmax(static_cast<float>(problem.scale))) return "it takes no unusual scale";
    if (std::int64_t{problem.queries} * problem.heads > schedule::Counts::kFull / 4 ||
        problem.width() > kMaxLength - kKeys) {
      return "there are more rows or keys than it can count";
    }
    const auto fits = [](const KeyLists& lists) {
      return lists.width == 0 || lists.cache.is_aligned_to(Layout == CacheLayout::kPlain ? 16 : 8);
    };
    return is_aligned(problem.q, problem.dim) && is_aligned(problem.out, problem.value_dim) &&
                   fits(problem.lists[0]) && fits(problem.lists[1])
               ? ""
               : "it needs contiguous, aligned rows in q, out and the caches";
  }

  /// In proportion to the queries, so a choice never depends on the batch.
  [[nodiscard]] double cost(const SparseAttentionProblem& problem,
                            const Target& target) const override {
    // For one tile on one SM. With 16 heads over fp8 the portable kernel wins, as it does not
    // scale the keys.
    constexpr double kMicrosecondsPerKey = Layout == CacheLayout::kPlain ? 0.03
                                           : Cluster == 1                ? 0.04
                                                                         : 0.032;
    return kMicrosecondsPerKey * Cluster * ceil_div(problem.heads, kConfig.rows()) *
           (problem.width() + 1.0) * problem.queries / target.processors;
  }

  [[nodiscard]] std::size_t workspace_size(const SparseAttentionProblem& problem,
                                           const Target& target) const override {
    return schedule_for(problem, target).workspace_bytes(as_dense(problem));
  }

  void run(const SparseAttentionProblem& problem, const Launch& launch) const override {
    const schedule::Schedule schedule = schedule_for(problem, launch.target);
    const bool has_second = problem.lists[1].width > 0;
    SparseParams params{make_params(kConfig, as_dense(problem), schedule, launch),
                        {problem.lists[0], problem.lists[1]},
                        has_second ? second_start_of(problem) : kMaxLength};
    params.lists = {.last_lengths = problem.lists[has_second ? 1 : 0].lengths,
                    .last_start = has_second ? params.second_start : 0,
                    .max_logits = by_request(problem.max_logits)};
    launch_kernel(problem.q.dtype == DType::kFloat16
                      ? sparse_attention_kernel<Instance<kConfig, Half>, Layout>
                      : sparse_attention_kernel<Instance<kConfig, BFloat16>, Layout>,
                  {.grid = dim3(schedule.workers * Cluster),
                   .threads = kConfig.threads(),
                   .shared_bytes = sizeof(Storage<kConfig>),
                   .cluster = Cluster,
                   .pdl = true},
                  launch, params);
    if (schedule.partials.rows > 0) schedule::combine_splits(params, launch);
  }

 private:
  static constexpr Config kConfig = kConfigFor<Layout, Cluster>;
  static_assert(sizeof(Storage<kConfig>) <= 227 * 1024);

  static schedule::Schedule schedule_for(const SparseAttentionProblem& problem,
                                         const Target& target) {
    schedule::Schedule schedule = schedule_of(kConfig, as_dense(problem), target);
    if (problem.batch_invariant || problem.max_logits.data != nullptr) schedule.partials = {};
    return schedule;
  }
};

}  // namespace
}  // namespace hopper

void add_hopper_operators(OperatorList<SparseAttentionProblem>& list) {
  using hopper::SparseOperator;
  list.push_back(std::make_unique<SparseOperator<CacheLayout::kPlain, 1>>("hopper.sparse"));
  list.push_back(std::make_unique<SparseOperator<CacheLayout::kV32, 1>>("hopper.sparse.v32"));
  list.push_back(std::make_unique<SparseOperator<CacheLayout::kV32, 2>>("hopper.sparse.v32.pair"));
  list.push_back(std::make_unique<SparseOperator<CacheLayout::kV4, 1>>("hopper.sparse.v4"));
  list.push_back(std::make_unique<SparseOperator<CacheLayout::kV4, 2>>("hopper.sparse.v4.pair"));
}

}  // namespace tilewright::cuda
