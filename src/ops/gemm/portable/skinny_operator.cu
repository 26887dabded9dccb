// The portable operator for a few rows of 16-bit values.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "ops/gemm/op.h"
#include "ops/gemm/portable/kernel.cuh"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/operands.h"

namespace tilewright::cuda::portable_gemm {
namespace {

constexpr Config kSkinny = config_for(DType::kBFloat16, Shape::kSkinny);

class SkinnyOperator final : public Operator<GemmProblem> {
 public:
  SkinnyOperator()
      : Operator({.name = "portable.skinny",
                  .backend = Backend::kPortable,
                  .tile_rows = kSkinny.rows,
                  .tile_columns = kSkinny.columns(),
                  .stages = kSkinny.stages,
                  .tile_depth = kSkinny.block_k(),
                  .band = Plan::kRasterHeight}) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (target.sm < 80) return "needs a GPU of compute capability 8.0 or later";
    if (size_of(problem.a.dtype) != 2) return "needs float16 or bfloat16 operands";
    return Operands(problem).b_k_major() ? "" : "needs weights with K contiguous";
  }

  /// On the scale of the other portable operators. Each row of tiles reads its weights anew.
  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    constexpr double kOverhead = 5.5, kTileOverhead = 1;
    constexpr double kKBlock = 0.5;  // With two CTAs on each SM.
    constexpr double kByteCopied = 8e-7, kByteOfB = 4.12e-7;
    const int groups = min(problem.batch, problem.rows);
    const std::int64_t down = ceil_div(problem.rows, kSkinny.rows);
    const std::int64_t row_tiles =
        problem.grouped ? max<std::int64_t>(groups, down + (groups / 2)) : problem.batch * down;
    const std::int64_t tiles = row_tiles * ceil_div(problem.columns, kSkinny.columns());
    const double tile = kTileOverhead + (ceil_div(problem.k, kSkinny.block_k()) * kKBlock);
    const double memory =
        2.0 * static_cast<double>(row_tiles) * problem.columns * problem.k * kByteOfB;
    const auto waves = static_cast<double>(ceil_div<std::int64_t>(tiles, 2 * target.processors));
    return kOverhead + (kByteCopied * static_cast<double>(workspace_size(problem, target))) +
           max(waves * tile, memory);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& /*target*/) const override {
    return Operands(problem).workspace_size();
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    launch_tiles(problem.a.dtype == DType::kFloat16
                     ? gemm_kernel<DType::kFloat16, Shape::kSkinny, 0>
                     : gemm_kernel<DType::kBFloat16, Shape::kSkinny, 0>,
                 {.problem = Operands(problem).prepare(launch),
                  .tile_rows = kSkinny.rows,
                  .tile_columns = kSkinny.columns()},
                 kThreads, sizeof(Shared<kSkinny>), launch);
  }
};

}  // namespace
}  // namespace tilewright::cuda::portable_gemm

namespace tilewright::cuda {

void add_portable_skinny_operators(OperatorList<GemmProblem>& list) {
  list.push_back(std::make_unique<portable_gemm::SkinnyOperator>());
}

}  // namespace tilewright::cuda
