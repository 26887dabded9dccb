// The cost model. A product takes about as long as the worst of four things: one SM's chain of
// tiles, L2, memory, and the energy that the power limit allows. The constants are microseconds,
// fitted to the times of every operator on an H100; docs/gemm.md says how to check them.
#include <algorithm>
#include <cmath>

#include "cuda/gemm/hopper/plan.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

/// What differs between 16-bit and fp8 operands. A value is one of the output's, over one block.
struct Rates {
  double value;   ///< On one SM.
  double energy;  ///< Of a value, as the whole card's time at its power limit.
  double block;   ///< The least that a block takes.
};

constexpr Rates kHalf{.value = 1.5e-5, .energy = 1.1e-7, .block = 0.066};
constexpr Rates kFloat8{.value = 1.9e-5, .energy = 1.6e-7, .block = 0.18};

constexpr double kStart = 2.2;
constexpr double kLateStart = 0.3;  ///< A large block cannot start beside its predecessor.
constexpr double kPairStart = 0.12;
constexpr double kLatency = 1.1;  ///< From freeing a stage until it is full.
constexpr double kPairLatency = 0.026;
constexpr double kTileEnd = 0.7;
constexpr double kValueOut = 4e-5;
constexpr double kHandover = 0.8;
constexpr double kValueHanded = 6.7e-5;

// A line is 128 bytes of a stage.
constexpr double kLineToSm = 0.001;
constexpr double kLineFromL2 = 8.8e-6;
constexpr double kLineEnergy = 4.4e-6;
constexpr double kByte = 3.4e-7;  ///< From or to memory.

/// Limits that lie close together get in each other's way, so this is a little above the greatest.
double soft_maximum(double a, double b, double c, double d) {
  const auto fourth = [](double x) { return x * x * x * x; };
  return std::sqrt(std::sqrt(fourth(a) + fourth(b) + fourth(c) + fourth(d)));
}

/// A problem's tiles, on average.
struct Load {
  double row_tiles;
  double products;  ///< Whose b is read.
  double rows;      ///< That a tile multiplies.
  double loaded_rows;
};

Load dense_load(const Plan& plan, const GemmProblem& problem) {
  const int height = plan.tiling.height(problem.rows);
  return {.row_tiles = 1.0 * problem.batch * plan.tiling.row_tiles(problem.rows),
          .products = problem.b.batch == 0 ? 1.0 : problem.batch,
          .rows = 1.0 * height,
          .loaded_rows = 1.0 * min(height, problem.rows)};
}

/// The offsets are on the device, so this takes rows to fall into groups at random.
Load grouped_load(const Plan& plan, const GemmProblem& problem) {
  const double groups = -problem.batch * std::expm1(-1.0 * problem.rows / problem.batch);
  const double most = plan.shape.rows;
  const double fill = problem.rows / groups / most;
  const double row_tiles = groups * std::max(1.0, fill + 0.5);
  const auto padded = [&](int step) {
    return std::clamp((problem.rows / row_tiles) + (step / 2.0), 1.0 * step, most);
  };
  return {.row_tiles = row_tiles,
          .products = groups,
          .rows = padded(plan.tiling.row_step),
          .loaded_rows = padded(plan.box_rows)};
}

/// The values of a tile that its slowest consumer answers for.
double paced_values(const Plan& plan, const GemmProblem& problem, const Load& load) {
  const Config config = config_for(plan.shape, problem);
  if (config.transposes() || config.small) return load.rows * plan.shape.columns;
  const double rows =
      problem.grouped ? std::clamp(load.rows + 32, 128.0, 256.0) : std::ceil(load.rows / 128) * 128;
  return rows * plan.shape.columns;
}

const Rates& rates_of(const GemmProblem& problem) {
  return size_of(problem.a.dtype) == 1 ? kFloat8 : kHalf;
}

double block_time(const Plan& plan, const GemmProblem& problem, const Load& load) {
  return soft_maximum(
      paced_values(plan, problem, load) * rates_of(problem).value, rates_of(problem).block,
      (load.loaded_rows + plan.shape.columns) * kLineToSm,
      (kLatency + (plan.shape.cluster > 1 ? kPairLatency : 0)) / plan.shared.stages);
}

double chain_time(const Plan& plan, const GemmProblem& problem, const Load& load) {
  const double values = paced_values(plan, problem, load);
  const double main_loop = plan.tiling.blocks * block_time(plan, problem, load);
  const double end = kTileEnd + (values * kValueOut);
  if (problem.grouped) {
    const double rounds = load.row_tiles * plan.tiling.column_tiles / plan.workers;
    return (rounds > 0.9 ? rounds + 0.5 : 1) * (main_loop + end);
  }
  const DenseOrder& order = plan.order;
  const double whole = ceil_div(order.whole, plan.workers) * (main_loop + end);
  if (order.split == 0) return whole;
  return whole + (main_loop / order.parts) + end + kHandover +
         (values * order.parts * kValueHanded);
}

}  // namespace

double dense_block_microseconds(const Plan& plan, const GemmProblem& problem) {
  return block_time(plan, problem, dense_load(plan, problem));
}

double cost(const Plan& plan, const GemmProblem& problem) {
  const Shape& shape = plan.shape;
  const Load load = problem.grouped ? grouped_load(plan, problem) : dense_load(plan, problem);
  const double blocks =
      load.row_tiles * plan.tiling.column_tiles * shape.cluster * plan.tiling.blocks;
  const double lines = blocks * ((load.loaded_rows / shape.cluster) + shape.columns);
  const double rows = 1.0 * problem.rows * (problem.grouped ? 1 : problem.batch);
  const double bytes =
      ((rows + (load.products * problem.columns)) * problem.depth * size_of(problem.a.dtype)) +
      (rows * problem.out_columns() * size_of(problem.out.dtype));
  const double energy =
      (blocks * load.rows * shape.columns * rates_of(problem).energy) + (lines * kLineEnergy);
  return kStart + (shape.small() ? 0 : kLateStart) + (shape.cluster > 1 ? kPairStart : 0) +
         soft_maximum(chain_time(plan, problem, load), lines * kLineFromL2, bytes * kByte, energy);
}

}  // namespace tilewright::cuda::hopper_gemm
