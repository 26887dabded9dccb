// The portable GEMM operators: which kernel takes which problem, and at what cost.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "ops/gemm/op.h"
#include "ops/gemm/portable/kernel.cuh"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/operands.h"

namespace tilewright::cuda {
namespace portable_gemm {
namespace {

/// What the operators for one type of operand share.
struct Family {
  DType dtype;
  const char* name;
  const char* refusal;
  double teraflops;   ///< A rough rate on an H100, which only has to rank operators.
  Features features;  ///< Which its problems must all need.
};

class PortableOperator final : public Operator<GemmProblem> {
 public:
  PortableOperator(const Family& family, Config config, void (*kernel)(Plan), int shared_bytes)
      : Operator({.name = std::string("portable.") + family.name + "_" +
                          std::to_string(config.rows) + "x" + std::to_string(kTileColumns),
                  .backend = Backend::kPortable,
                  .tile_rows = config.rows,
                  .tile_columns = kTileColumns,
                  .stages = config.stages,
                  .tile_depth = config.block_k(),
                  .band = Plan::kRasterHeight,
                  .features = family.features}),
        family_(family),
        kernel_(kernel),
        shared_bytes_(shared_bytes) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (target.sm < 80) return "needs a GPU of compute capability 8.0 or later";
    const DType dtype =
        problem.a.dtype == DType::kFloat8E5M2 ? DType::kFloat8E4M3 : problem.a.dtype;
    return dtype == family_.dtype && features_of(problem) == family_.features ? ""
                                                                              : family_.refusal;
  }

  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    constexpr double kOverhead = 8;
    constexpr double kMemoryRate = 2.5e6;  // Bytes in a microsecond.
    const Spread spread = spread_of(problem);
    const double bytes = k_bytes(problem) * spread.gemms * (spread.height + problem.columns);
    const double copied = 2.0 * static_cast<double>(Operands(problem).workspace_size());
    return kOverhead + (copied / kMemoryRate) +
           max(chain(problem, target, splits_for(problem, target)), bytes / kMemoryRate);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& target) const override {
    return workspace_of(problem, splits_for(problem, target)).end;
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    const Operands operands(problem);
    SplitK split_k{.splits = splits_for(problem, launch.target)};
    if (split_k.splits > 1) {
      const Workspace workspace = workspace_of(problem, split_k.splits);
      auto* base = static_cast<std::byte*>(launch.workspace);
      split_k.partials = base + workspace.partials;
      split_k.flags = reinterpret_cast<std::uint64_t*>(base + workspace.flags);
      split_k.token = fresh_token(split_k.flags, workspace.count, launch);
    }
    launch_tiles(kernel_,
                 {.problem = operands.prepare(launch),
                  .tile_rows = info().tile_rows,
                  .b_k_major = operands.b_k_major(),
                  .split_k = split_k},
                 kThreads, shared_bytes_, launch);
  }

 private:
  struct Spread {
    int gemms, height;
    std::int64_t tiles;
  };

  /// After any copies of the operands come `count` partials, and then a flag for each.
  struct Workspace {
    int count;
    std::size_t partials, flags, end;
  };

  /// Offsets lie on the device, so this takes the groups to be of one size.
  [[nodiscard]] Spread spread_of(const GemmProblem& problem) const {
    const int gemms = problem.grouped ? clamp(problem.rows, 1, problem.batch) : problem.batch;
    const int height = problem.grouped ? ceil_div(problem.rows, gemms) : problem.rows;
    const auto slots = std::int64_t{gemms} * ceil_div(height, info().tile_rows);
    return {gemms, height, slots * ceil_div(problem.columns, kTileColumns)};
  }

  [[nodiscard]] double k_bytes(const GemmProblem& problem) const {
    return 1.0 * round_up(problem.k, info().tile_depth) * size_of(family_.dtype);
  }

  /// The microseconds that one SM's tiles take, if memory keeps up.
  [[nodiscard]] double chain(const GemmProblem& problem, const Target& target, int splits) const {
    constexpr double kTileOverhead = 1.5, kReduction = 1.5;
    constexpr double kH100Processors = 132;
    constexpr double kProcessorRate = 4e4;  // Bytes in a microsecond.
    const int rows = info().tile_rows;
    const auto waves = ceil_div<std::int64_t>(spread_of(problem).tiles * splits, target.processors);
    const double flop = 2 * k_bytes(problem) / size_of(family_.dtype) * rows * kTileColumns;
    const double tile = max(flop * kH100Processors / family_.teraflops / 1e6,
                            k_bytes(problem) * (rows + kTileColumns) / kProcessorRate);
    const double partials = (splits - 1.0) * min(problem.rows, rows) * kTileColumns * sizeof(float);
    return (static_cast<double>(waves) * ((tile / splits) + kTileOverhead)) +
           (splits > 1 ? kReduction + (partials / kProcessorRate) : 0);
  }

  /// The number that ends soonest, within two CTAs for each SM.
  [[nodiscard]] int splits_for(const GemmProblem& problem, const Target& target) const {
    constexpr int kLeastKBlocks = 4;
    const std::int64_t tiles = spread_of(problem).tiles;
    if (problem.grouped || tiles == 0) return 1;
    const auto room = static_cast<int>(std::int64_t{2} * target.processors / tiles);
    const int most =
        min(min(room, SplitK::kMostSplits), problem.k / (kLeastKBlocks * info().tile_depth));
    int best = 1;
    for (int splits = 2; splits <= most; ++splits) {
      if (chain(problem, target, splits) < chain(problem, target, best)) best = splits;
    }
    return best;
  }

  [[nodiscard]] Workspace workspace_of(const GemmProblem& problem, int splits) const {
    const auto count = static_cast<int>(spread_of(problem).tiles * (splits - 1));
    const auto partials = round_up<std::size_t>(Operands(problem).workspace_size(), kVectorBytes);
    const std::size_t flags = partials + (sizeof(float) * count * info().tile_rows * kTileColumns);
    return {count, partials, flags, flags + (sizeof(std::uint64_t) * count)};
  }

  Family family_;
  void (*kernel_)(Plan);
  int shared_bytes_;
};

template <DType kType, Shape kShape, Features kFeatures>
void add_operator(OperatorList<GemmProblem>& list, const Family& family) {
  constexpr Config C = config_for(kType, kShape, kFeatures);
  list.push_back(std::make_unique<PortableOperator>(
      family, C, gemm_kernel<kType, kShape, kFeatures>, static_cast<int>(sizeof(Shared<C>))));
}

template <DType kType, Features kFeatures = 0>
void add_family(OperatorList<GemmProblem>& list, const char* name, const char* refusal,
                double teraflops) {
  const Family family{.dtype = kType,
                      .name = name,
                      .refusal = refusal,
                      .teraflops = teraflops,
                      .features = kFeatures};
  add_operator<kType, Shape::kTall, kFeatures>(list, family);
  add_operator<kType, Shape::kFlat, kFeatures>(list, family);
}

}  // namespace
}  // namespace portable_gemm

void add_portable_operators(OperatorList<GemmProblem>& list) {
  using portable_gemm::add_family;
  add_family<DType::kFloat16>(list, "mma_fp16", "needs float16 operands", 400);
  add_family<DType::kBFloat16>(list, "mma_bf16", "needs bfloat16 operands", 400);
  add_family<DType::kFloat8E4M3>(list, "mma_fp8", "needs fp8 operands", 250);
  add_family<DType::kInt8>(list, "mma_int8", "needs int8 operands", 750);
  add_family<DType::kFloat32>(list, "fma_fp32", "needs float32 operands", 35);
  add_family<DType::kFloat8E4M3, kSmallScaleBlocks>(list, "mma_fp8_block32",
                                                    "needs fp8 operands in blocks of 32", 200);
  add_family<DType::kFloat32, kPackedWeights>(list, "fma_fp32_packed",
                                              "needs 4-bit weights under float32", 25);
}

}  // namespace tilewright::cuda
