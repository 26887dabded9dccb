// The layer takes about as long as the worse of two things: memory, and one SM's chain of tiles.
// The constants are microseconds, fitted to the choice between this kernel and the other operators
// on some 320 layers of ten shapes, on an H100.
#include "ops/moe/hopper/fused/cost.h"

#include <algorithm>
#include <cmath>

#include "core/argument.h"

namespace tilewright::cuda::fused_moe {
namespace {

constexpr double kStartAndEnd = 12.5;
constexpr double kChoice = 0.00179;  ///< To count and to sort it.
constexpr double kByte = 3.21e-7;
constexpr double kKBlock = 0.726;
constexpr double kHalfRow = 0.00189, kFloat8Row = 0.00579;  ///< In a k-block.
constexpr double kRowFinished = 0.00793;
constexpr double kCachedBytes = 40 << 20;  ///< Of the results. The others pass through memory.

}  // namespace

double cost(const Plan& plan, const MoeProblem& problem) {
  // The choices are on the device, so this takes them to be random.
  const double rows = problem.up.rows;
  const double experts = -problem.gather.experts * std::expm1(-rows / problem.gather.experts);
  const double most_rows = plan.tilings[kUp].most_rows.value();
  const double row_tiles = std::max(experts, (rows / most_rows) + (experts / 2));
  const double height =
      std::clamp<double>((rows / row_tiles) + (kRowStep / 2.0), kRowStep, most_rows);

  const double k_block = kKBlock + (height * (is_fp8(problem.up.a.dtype) ? kFloat8Row : kHalfRow));
  double one_of_each = 0;
  double share = 0;  // Of a worker.
  for (const gemm_schedule::Tiling& tiling : plan.tilings) {
    const double tile = (tiling.k_blocks * k_block) + (height * kRowFinished);
    one_of_each += tile;
    share += tile * row_tiles * tiling.column_tiles / plan.workers;
  }
  const double chain = std::max(one_of_each, share + (one_of_each / 4));

  const double weights =
      3 * experts * problem.down.columns * problem.down.k * size_of(problem.down.b.dtype);
  const double spilled = std::max((2 * rows * problem.down.columns) - kCachedBytes, 0.0);
  const double memory = (weights + spilled) * kByte;
  const double tiles = std::pow(std::pow(chain, 8) + std::pow(memory, 8), 1.0 / 8);
  return kStartAndEnd + (rows * kChoice) + tiles + (spilled * kByte);
}

}  // namespace tilewright::cuda::fused_moe
