// The portable operators for narrow weights under 16-bit activations.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "ops/gemm/narrow/layout.h"
#include "ops/gemm/op.h"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/narrow_kernels.h"
#include "ops/gemm/portable/operands.h"

namespace tilewright::cuda::portable_gemm {
namespace {

class NarrowOperator final : public Operator<GemmProblem> {
 public:
  NarrowOperator(int rows, int columns)
      : Operator({.name = "portable.narrow_" + std::to_string(rows) + "x" + std::to_string(columns),
                  .backend = Backend::kPortable,
                  .tile_rows = rows,
                  .tile_columns = columns,
                  .stages = 2,
                  .tile_depth = kWarpK * kTileColumns / columns,
                  .band = Plan::kRasterHeight,
                  .features = kAllFeatures}) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (target.sm < 80) return "needs a GPU of compute capability 8.0 or later";
    const bool fits = narrow_gemm::has_narrow_weights(problem) && size_of(problem.a.dtype) == 2;
    if (!fits) return "needs 4-bit or 8-bit weights under 16-bit inputs";
    if (shared_bytes(plan_of(problem)) > target.shared_memory) return "needs more shared memory";
    return narrow_gemm::scale_refusal(problem);
  }

  /// Fitted on an H100, and on the scale of the other portable operators. Groups are taken to fill
  /// at random.
  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    constexpr double kOverhead = 8;
    constexpr double kTileOverhead = 2;
    constexpr double kKBlock = 0.2, kKBlockRow = 0.008, kByteOfA = 1.2e-5;
    constexpr double kByteCopied = 8e-7, kByteOfB = 3.6e-7;
    const double rows = info().tile_rows;
    const double matrices = problem.grouped
                                ? -problem.batch * std::expm1(-1.0 * problem.rows / problem.batch)
                                : problem.batch;
    const double slots = problem.grouped
                             ? std::max(matrices, (problem.rows / rows) + (matrices / 2))
                             : matrices * std::ceil(problem.rows / rows);
    const double own_rows = std::max(problem.rows * (problem.grouped ? 1 : matrices), 1.0) / slots;
    const double k_block = kKBlock + (kKBlockRow * std::min(std::ceil(own_rows / 16) * 16, rows)) +
                           (kByteOfA * 2 * own_rows * info().tile_depth);
    const double waves =
        std::ceil(slots * ceil_div(problem.columns, info().tile_columns) / target.processors);
    const double tile = kTileOverhead + (ceil_div(problem.k, info().tile_depth) * k_block);
    const double memory =
        matrices * problem.columns * narrow_gemm::column_bytes(problem) * kByteOfB;
    return kOverhead + (kByteCopied * static_cast<double>(workspace_size(problem, target))) +
           std::max(waves * tile, memory);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& /*target*/) const override {
    return Operands(problem).workspace_size();
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    const NarrowPlan plan = plan_of(Operands(problem).prepare(launch));
    launch_tiles(problem.a.dtype == DType::kFloat16 ? narrow_float16_kernel(plan.tile_rows)
                                                    : narrow_bfloat16_kernel(plan.tile_rows),
                 plan, kNarrowThreads, shared_bytes(plan), launch);
  }

 private:
  [[nodiscard]] NarrowPlan plan_of(const GemmProblem& problem) const {
    NarrowPlan plan{
        {.problem = problem, .tile_rows = info().tile_rows, .tile_columns = info().tile_columns}};
    const Packing& packing = problem.packing;
    plan.problem.alpha = narrow_gemm::alpha_of(problem);
    plan.copies_tables = narrow_gemm::has_aligned_tables(problem);
    const bool converts = !plan.copies_tables && packing.format == WeightFormat::kInt4;
    plan.block_k = info().tile_depth;
    plan.weights = narrow_gemm::lay_out(problem, plan.tile_columns, plan.block_k,
                                        converts ? DType::kFloat32 : packing.scale_dtype);
    plan.stage_bytes = plan.weights.bytes + (2 * plan.tile_rows * plan.block_k);
    plan.table_step = (plan.block_k >> packing.group_shift) * packing.scale_group;
    return plan;
  }

  /// The stages, which have room for the tile's results too.
  static int shared_bytes(const NarrowPlan& plan) {
    return narrow_stages(plan.tile_rows, plan.problem.packed()) * plan.stage_bytes;
  }
};

}  // namespace
}  // namespace tilewright::cuda::portable_gemm

namespace tilewright::cuda {

void add_portable_narrow_operators(OperatorList<GemmProblem>& list) {
  constexpr std::array<std::pair<int, int>, 6> kTiles{
      {{8, 32}, {8, 64}, {16, 32}, {16, 64}, {16, 128}, {64, 128}}};
  for (const auto& [rows, columns] : kTiles) {
    list.push_back(std::make_unique<portable_gemm::NarrowOperator>(rows, columns));
  }
}

}  // namespace tilewright::cuda
