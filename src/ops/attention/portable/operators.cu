// The portable attention operators: which kernel takes which problem, and at what cost.
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <string_view>

#include "cuda/runtime.h"
#include "cuda/tile/damage.cuh"
#include "ops/attention/op.h"
#include "ops/attention/portable/combine.cuh"
#include "ops/attention/portable/config.h"
#include "ops/attention/portable/fma_attention.cuh"
#include "ops/attention/portable/mma_attention.cuh"
#include "ops/attention/portable/plan.h"

namespace tilewright::cuda {
namespace portable {

template <class Attention>
__global__ void __launch_bounds__(Attention::kThreads, Attention::kCtasPerSm)
    attention_kernel(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& memory = reinterpret_cast<Attention::Shared&>(shared);
  const bool dense = plan.problem.layout == KvLayout::kDense;
  const Damage damage = dense ? Damage{} : cta_find_damage(plan.problem);
  if (threadIdx.x == 0) memory.tile = plan.tile(plan.first_cta + blockIdx.x, damage);
  __syncthreads();
  if (memory.tile.rows == 0) return;
  Attention attention(plan, memory);
  attention.attend();
  attention.store();
}

namespace {

/// Rough rates on an H100, which only have to rank these kernels and put them behind Hopper's.
constexpr double kPlainTeraflops = 300;
constexpr double kGeneralTeraflops = 160;
constexpr double kFmaTeraflops = 20;
constexpr double kBytesPerMicrosecond = 2.4e6;

template <class Attention>
class PortableOperator : public Operator<AttentionProblem> {
 public:
  PortableOperator(const std::string& name, int rows, int keys, int slice_columns,
                   bool splits = false)
      : Operator({.name = "portable." + name,
                  .backend = Backend::kPortable,
                  .tile_rows = rows,
                  .tile_columns = keys}),
        slice_columns_(slice_columns),
        splits_(splits) {}

  [[nodiscard]] std::size_t workspace_size(const AttentionProblem& problem,
                                           const Target& target) const override {
    const std::size_t bytes = plan_for(problem, target).splits.bytes();
    return bytes > 0 ? kAlignment + bytes : 0;
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    constexpr std::int64_t kLargestGrid = std::numeric_limits<int>::max();
    Plan plan = plan_for(problem, launch.target);
    Splits& splits = plan.splits;
    splits.values = reinterpret_cast<float*>(
        round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment));
    splits.denominators = splits.values_of(splits.count, 0, 0);
    for (; plan.first_cta < plan.ctas(); plan.first_cta += kLargestGrid) {
      const auto ctas = static_cast<unsigned>(min(plan.ctas() - plan.first_cta, kLargestGrid));
      const LaunchShape shape{.grid = dim3(ctas, splits.count),
                              .threads = Attention::kThreads,
                              .shared_bytes = sizeof(typename Attention::Shared)};
      launch_kernel(attention_kernel<Attention>, shape, launch, plan);
    }
    if (splits.count == 1) return;
    const auto ctas = ceil_div<std::int64_t>(combining_threads(plan), kCombineThreads);
    launch_with_pdl(combine_kernel, grid_of(ctas, kCombineThreads), launch, plan);
  }

 protected:
  /// Lengths lie on the device, so this counts every tile as whole and every key as visible.
  /// Split-KV is counted against the kernels that lack it, which keeps them all behind Hopper's.
  [[nodiscard]] double microseconds(const AttentionProblem& problem, const Target& target,
                                    int columns, double teraflops) const {
    constexpr int kTileOverheadKeys = 256;  // Finding the tile, loading Q and storing the output.
    const double overhead =
        problem.layout == KvLayout::kDense && size_of(problem.k.dtype) > 1 ? 5 : 12;
    constexpr double kH100Processors = 132;
    const auto waves = ceil_div<std::int64_t>(plan_for(problem, target).ctas(), target.processors);
    const int keys = round_up(problem.kv_rows, info().tile_columns) + kTileOverheadKeys;
    const double tile_flops = 2.0 * info().tile_rows * keys * columns;
    const int forgone = splits_ ? 1 : splits_for(plan_for(problem, target), target).count;
    const double tiles = static_cast<double>(waves) * kH100Processors;
    const double bytes = 1.0 * keys * columns * size_of(problem.k.dtype);  // Of a tile.
    return overhead +
           (tiles * forgone * max(tile_flops / teraflops / 1e6, bytes / kBytesPerMicrosecond));
  }

 private:
  static constexpr std::uintptr_t kAlignment = 32;

  static Splits splits_for(const Plan& plan, const Target& target) {
    const int fitting = target.shared_memory / static_cast<int>(sizeof(typename Attention::Shared));
    return plan_splits(plan, clamp(fitting, 1, Attention::kCtasPerSm) * target.processors);
  }

  [[nodiscard]] Plan plan_for(const AttentionProblem& problem, const Target& target) const {
    Plan plan = make_plan(problem, info().tile_rows, slice_columns_);
    if (splits_) plan.splits = splits_for(plan, target);
    return plan;
  }

  int slice_columns_;
  bool splits_;
};

/// Why a problem needs a general kernel, or an empty view if it does not.
std::string_view need_for_general(const AttentionProblem& problem) {
  if (problem.layout == KvLayout::kPaged) return "takes no paged cache";
  if (size_of(problem.q.dtype) == 1 || !problem.q_scale.is_one() || !problem.k_scale.is_one() ||
      !problem.v_scale.is_one()) {
    return "takes no fp8 or quantisation scale";
  }
  if (needs_shaping(problem)) return "takes no softcap, ALiBi, mask or unusual scale";
  if (!is_chunked(problem.q, problem.dim) || !is_chunked(problem.k, problem.dim) ||
      !is_chunked(problem.v, problem.value_dim)) {
    return "needs the rows of q, k and v to be contiguous multiples of 16 bytes, aligned to 16";
  }
  return {};
}

template <class Element, Config kConfig>
class MmaOperator final : public PortableOperator<MmaAttention<Element, kConfig>> {
 public:
  MmaOperator()
      : MmaOperator::PortableOperator(
            std::string(kIsHalf<Element> ? "mma_fp16_d" : "mma_bf16_d") +
                std::to_string(kConfig.dim) + (kConfig.general ? "_general" : ""),
            kConfig.rows(), kConfig.keys, kConfig.value_dim(), kConfig.general) {}

  [[nodiscard]] std::string_view refusal(const AttentionProblem& problem,
                                         const Target& target) const override {
    if (target.sm < 80) return "needs a GPU of compute capability 8.0 or later";
    const DType dtype = problem.q.dtype;
    if (kIsHalf<Element> && dtype != DType::kFloat16) return "needs float16 queries";
    if (!kIsHalf<Element> && dtype != DType::kBFloat16 && dtype != DType::kFloat8E4M3) {
      return "needs bfloat16 or fp8 queries";
    }
    if (width_for(problem.dim, problem.value_dim) != kConfig.dim) return "is for other head dims";
    return kConfig.general ? std::string_view() : need_for_general(problem);
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    return this->microseconds(problem, target, kConfig.dim + kConfig.value_dim(),
                              kConfig.general ? kGeneralTeraflops : kPlainTeraflops);
  }
};

class FmaOperator final : public PortableOperator<FmaAttention> {
 public:
  FmaOperator()
      : PortableOperator("fma_fp32", FmaAttention::kSide, FmaAttention::kSide, kWidestSlice) {}

  [[nodiscard]] std::string_view refusal(const AttentionProblem& problem,
                                         const Target& target) const override {
    if (target.sm < 80) return "needs a GPU of compute capability 8.0 or later";
    return problem.q.dtype == DType::kFloat32 ? "" : "needs float32 queries";
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    const int columns = round_up(problem.dim, FmaAttention::kSide) +
                        round_up(min(problem.value_dim, kWidestSlice), FmaAttention::kSide);
    return microseconds(problem, target, columns, kFmaTeraflops);
  }
};

template <Config kConfig>
void add_mma_operators(OperatorList<AttentionProblem>& list) {
  list.push_back(std::make_unique<MmaOperator<Half, kConfig>>());
  list.push_back(std::make_unique<MmaOperator<BFloat16, kConfig>>());
}

}  // namespace
}  // namespace portable

void add_portable_operators(OperatorList<AttentionProblem>& list) {
  portable::add_mma_operators<portable::kPlain64>(list);
  portable::add_mma_operators<portable::kPlain128>(list);
  portable::add_mma_operators<portable::kPlain256>(list);
  portable::add_mma_operators<portable::kGeneral64>(list);
  portable::add_mma_operators<portable::kGeneral128>(list);
  portable::add_mma_operators<portable::kGeneral256>(list);
  portable::add_mma_operators<portable::kGeneral576>(list);
  list.push_back(std::make_unique<portable::FmaOperator>());
}

}  // namespace tilewright::cuda
