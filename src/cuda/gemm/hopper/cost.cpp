// The cost model.
#include <algorithm>
#include <cmath>

#include "cuda/gemm/hopper/plan.h"

namespace tilewright::cuda::hopper_gemm {

double block_microseconds(const Shape& shape, const Config& config, double rows) {
  const double padded = config.transposes() ? rows : std::ceil(rows / kPiece) * kPiece;
  const double tensor = padded * shape.columns / 32 / 1500;
  const double l2 = ((rows / shape.cluster) + shape.columns) * 128 / 45e3;
  return std::max(tensor, l2);
}

double cost(const Plan& plan, const GemmProblem& problem, const Target& /*target*/) {
  const Config config = config_for(plan.shape, problem);
  const double weights = 1.0 *
                         (problem.grouped ? std::min(problem.batch, problem.rows) : problem.batch) *
                         problem.columns * problem.depth * config.element_bytes();
  double busy = 0;
  if (problem.grouped) {
    const double groups = std::min(problem.batch, problem.rows);
    const double row_tiles =
        std::max(groups, (1.0 * problem.rows / plan.shape.rows) + (groups / 2));
    const double rounds = (row_tiles * plan.tiling.column_tiles / plan.workers) + 0.5;
    busy = rounds * ((plan.tiling.blocks *
                      block_microseconds(plan.shape, config, problem.rows / row_tiles + 8)) +
                     0.5);
  } else {
    const double block = block_microseconds(
        plan.shape, config, std::min(problem.rows, plan.tiling.height(problem.rows)));
    busy = ceil_div(plan.order.whole, plan.workers) * ((plan.tiling.blocks * block) + 0.5);
    if (plan.order.split > 0) busy += (plan.tiling.blocks * block / plan.order.parts) + 2;
  }
  return 2 + std::max(busy, weights / 3e6) + (0.05 * busy);
}

}  // namespace tilewright::cuda::hopper_gemm
