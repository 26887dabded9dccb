#include "ops/gemm/hopper/plan.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/argument.h"
#include "ops/gemm/hopper/cost.h"
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/hopper/shapes.h"
#include "ops/gemm/schedule/plan.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

constexpr int kStageRowBytes = 128;
constexpr int kReservedBytes = 1024;            ///< Of shared memory, by the system, for each CTA.
constexpr int kRowsLostInATile = 48;            ///< A tile's fixed cost, in rows of work.
constexpr double kLoadMicroseconds = 0.8;       ///< From memory to a stage, on an idle card.
constexpr double kHeadStartMicroseconds = 0.8;  ///< What a split takes to store its partial.
// A helper's pause between two tiles: a fixed part, and one for each value of its partial.
constexpr double kTurnMicroseconds = 0.45, kValueStored = 7.5e-5;

/// c is laid out as an aligned output is, and so can pass through the same staging area.
bool has_c_like_output(const GemmProblem& problem) {
  const Matrix& c = problem.c;
  const Matrix& out = problem.out;
  const auto is_alike = [](std::int64_t own, std::int64_t of_out) {
    return of_out == 1 ? own == 1 : own % 8 == 0;
  };
  return c.data != nullptr && c.dtype == out.dtype &&
         reinterpret_cast<std::uintptr_t>(c.data) % 16 == 0 && c.batch % 8 == 0 &&
         is_alike(c.row, out.row) && is_alike(c.column, out.column);
}

bool has_only_line_scales(const GemmProblem& problem) {
  const auto is_plain = [](const OperandScale& scale) {
    return is_for_epilogue(scale) && scale.bytes == 4 && scale.mn_shift == 0;
  };
  const OperandScale& b = problem.b_scale;
  const bool has_pairs = b.mn == 1 && b.batch % 2 == 0 && problem.columns % 2 == 0 &&
                         reinterpret_cast<std::uintptr_t>(b.data) % 8 == 0;
  return is_fp8(problem.a.dtype) && is_plain(problem.a_scale) && is_plain(b) && has_pairs &&
         !problem.gated() && problem.bias.data == nullptr && problem.row_weights == nullptr;
}

void choose_epilogue(const GemmProblem& problem, Plan& plan) {
  plan.out_is_aligned = has_aligned_output(problem);
  plan.word_store = plan.out_is_aligned && size_of(problem.out.dtype) == 4 && !problem.gated() &&
                    !has_exact_terms(problem);
  if (problem.is_exact()) return;  // DirectStore adds its terms, as integers.
  plan.tma_store = plan.shape.swap_ab || has_tma_output(problem);
  plan.gate_store = gates_in_registers(problem) && !Operand::b(problem).mn_major();
  const auto by_mn = [](const OperandScale& scale) {
    return is_for_epilogue(scale) && scale.mn != 0;
  };
  plan.has_broadcasts = by_mn(problem.a_scale) || by_mn(problem.b_scale) ||
                        problem.bias.data != nullptr || problem.row_weights != nullptr;
  plan.has_line_scales = has_only_line_scales(problem);
  plan.has_narrow_scales = problem.a_scale.bytes < 4 || problem.b_scale.bytes < 4;
  plan.has_tensor_scale =
      !plan.has_broadcasts &&
      (problem.alpha != 1 || is_for_epilogue(problem.a_scale) || is_for_epilogue(problem.b_scale));
  const bool activates = problem.activation != Activation::kNone && !problem.gated();
  plan.stages_c = plan.tma_store && !activates && has_c_like_output(problem);
  plan.has_elementwise = (problem.c.data != nullptr && !plan.stages_c) || activates;
}

/// Tiles that are lower than the shape allows may fill a wave that would be partly empty. Each
/// shape tries the heights down to the next shape's.
int most_rows(const Shape& shape, const GemmProblem& problem, const Tiling& tiling, int workers) {
  if (problem.grouped || (shape.small() && !shape.swap_ab) || shape.splits > 1) return shape.rows;
  int best = shape.rows;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (int rows = shape.rows; rows > shape.rows - kSubtile; rows -= tiling.row_step) {
    const int row_tiles = ceil_div(problem.rows, rows);
    const std::int64_t tiles = std::int64_t{problem.batch} * row_tiles * tiling.column_tiles;
    const int height = round_up(ceil_div(problem.rows, row_tiles), tiling.row_step);
    const std::int64_t span = ceil_div<std::int64_t>(tiles, workers) * (height + kRowsLostInATile);
    if (span < least) {
      best = rows;
      least = span;
    }
  }
  return best;
}

/// Whether two k-blocks of a column of b are an aligned 256 bytes. Memory is quicker with such
/// runs.
bool has_paired_lines(const GemmProblem& problem) {
  const Matrix& b = problem.b;
  return !narrow_gemm::has_narrow_weights(problem) && b.row == 1 &&
         b.column * size_of(b.dtype) % 256 == 0;
}

/// A prefetch under PDL pays where few workers ask for the same data, or where a grouped GEMM has
/// yet to read its offsets. Too long a one holds up the first loads.
void choose_prefetches(const GemmProblem& problem, Plan& plan) {
  const int early_k_blocks = clamp(plan.tiling.k_blocks / 4, 4, 8);
  if (problem.grouped) {
    plan.of_a.early_k_blocks = plan.tiling.column_tiles == 1 ? early_k_blocks : 0;
    plan.of_b.once = problem.rows / problem.batch < kWarpRows;
    if (plan.of_b.once && has_paired_lines(problem)) plan.of_b.fetched_bytes = 256;
    plan.of_b.early_k_blocks = problem.rows / problem.batch < kSubtile ? early_k_blocks : 4;
    return;
  }
  const bool swap_ab = plan.shape.swap_ab;
  const int readers = swap_ab ? plan.tiling.column_tiles : plan.tiling.row_tiles(problem.rows);
  if (readers == 1 && (problem.batch == 1 || (swap_ab ? problem.a : problem.b).batch != 0)) {
    Reading& weights = swap_ab ? plan.of_a : plan.of_b;
    weights.once = true;
    weights.early_k_blocks = early_k_blocks;
  }
}

/// The CTAs of a cluster take the boxes of a in turn, and multicast them.
void choose_boxes(const GemmProblem& problem, Plan& plan) {
  const int height = problem.grouped ? 0 : plan.tiling.height(problem.rows);
  const int rows = min(height, problem.rows);
  const int own_rows = plan.shape.cluster == 1 ? rows : round_up(ceil_div(rows, 2), 8);
  const int grouped_rows = problem.a_rows != nullptr ? kGatheredRows : plan.shape.rows / 4;
  const int box_rows = problem.grouped ? grouped_rows : own_rows;
  if (plan.shape.tcgen05) {  // Its verifier lets no MMA read stale data, so no box is cut short.
    plan.of_a = {Operand::a(problem).boxing(round_up(box_rows, kWarpRows), /*tile_mn=*/0)};
    plan.of_b = {Operand::b(problem).boxing(plan.shape.columns, /*tile_mn=*/0)};
  } else {
    plan.of_a = {Operand::a(problem).boxing(box_rows, height)};
    plan.of_b = {Operand::b(problem).boxing(plan.shape.columns, plan.shape.columns)};
  }
}

/// If every SM asked for all its stages at once, the first loads of SMs that start late, and the
/// block scales, would queue behind them. A few slow k-blocks are work enough to cover the wait for
/// the next ones.
int opening_k_blocks(const Plan& plan, const GemmProblem& problem, double k_block_time) {
  const double k_blocks = std::ceil(kLoadMicroseconds / k_block_time);
  const int most = min(has_block_scales(problem) ? 4 : 3, plan.shared.stages - 1);
  const bool pays = !plan.of_a.once && !plan.of_b.once && k_blocks <= most;
  return pays ? static_cast<int>(k_blocks) : plan.tiling.k_blocks;
}

SharedLayout lay_out(const Plan& plan, const GemmProblem& problem, const Target& target) {
  const Config config = config_for(plan.shape, problem);
  const int rows =
      min(problem.grouped ? plan.shape.rows : plan.tiling.height(problem.rows), problem.rows);
  // wgmma may read rows of a past these. They lie in the same stage, and their results are dropped.
  const int a_bytes = round_up(round_up(rows, plan.of_a.box_mn.value()), 8) * kStageRowBytes;
  // A consumer stages one subtile in fp32, or up to two in 16 bits. A low tile needs room for only
  // some warps' rows.
  const bool stages_all = plan.shape.swap_ab || (is_fp8(problem.a.dtype) && !plan.shape.small());
  const int warps = stages_all ? 4 : min(ceil_div(rows, kWarpRows), 4);
  SharedLayout layout{
      .a_bytes = a_bytes,
      .stage_bytes = a_bytes + (config.narrow_weights ? plan.weights.bytes
                                                      : plan.shape.columns * kStageRowBytes),
      .staging_bytes = warps * kWarpRowsBytes * (plan.tma_store ? config.staged_subtiles() : 2),
      .consumers = plan.shape.consumers()};
  const auto stages_in = [&](int bytes) {
    return min((bytes - layout.bytes()) / layout.stage_bytes, kMaxStages);
  };

  // Half is left for the next kernel (PDL), unless the rest cannot cover memory's latency.
  const int in_half = stages_in((target.shared_memory - kReservedBytes) / 2);
  const bool leaves_half =
      config.leaves_registers(layout.consumers) && !problem.grouped && in_half >= 6;
  layout.stages = leaves_half ? in_half : stages_in(target.shared_memory);
  return layout;
}

/// A warp holds 16 x 64 values of each subtile, and stores only those that have rows of the tile.
int partial_vectors(const Config& config, int height) {
  if (config.wide) return 8 * config.subtiles;
  return config.transposes() ? height / 8 : 8 * (config.small() ? 1 : 2 * ceil_div(height, 128));
}

}  // namespace

Plan make_plan(Shape shape, const GemmProblem& problem, const Target& target) {
  if (problem.a_rows != nullptr) shape.cluster = 1;  // Gathered rows cannot be multicast.
  const Config config = config_for(shape, problem);
  const bool mn_major = Operand::a(problem).mn_major();
  const int columns = shape.columns * shape.cluster;
  Plan plan{.shape = shape,
            .tiling = {.row_step = mn_major ? kSubtile : config.row_step(),
                       .columns = columns,
                       .column_tiles = ceil_div(problem.columns, columns),
                       .k_blocks = ceil_div(problem.k, config.block_k())}};
  const int most_workers = target.processors / shape.cluster;
  plan.tiling.most_rows = Divisor(most_rows(shape, problem, plan.tiling, most_workers));
  plan.tiling.raster_height = min(shape.raster_height(), plan.tiling.row_tiles(problem.rows));
  plan.tiling.raster_tiles = Divisor(plan.tiling.raster_height * plan.tiling.column_tiles);
  choose_epilogue(problem, plan);
  choose_boxes(problem, plan);
  if (!shape.tcgen05) choose_prefetches(problem, plan);  // Its verifier knows no prefetch.
  if (config.narrow_weights) {
    plan.weights =
        narrow_gemm::lay_out(problem, shape.columns, config.block_k(), problem.packing.scale_dtype);
  }
  plan.shared = lay_out(plan, problem, target);
  const double k_block_time = k_block_microseconds(plan, problem);
  plan.opening_k_blocks = opening_k_blocks(plan, problem, k_block_time);

  if (problem.grouped) {
    plan.workers =
        gemm_schedule::grouped_workers(plan.tiling, problem.batch, problem.rows, most_workers);
  } else {
    const double turn =
        kTurnMicroseconds + (kValueStored * shape.columns * plan.tiling.height(problem.rows));
    plan.order = gemm_schedule::plan_dense(plan.tiling, problem.batch, problem.rows,
                                           {.workers = most_workers,
                                            .splits = shape.splits,
                                            .head_start = kHeadStartMicroseconds / k_block_time,
                                            .turn = turn / k_block_time});
    plan.workers = plan.order.workers;
    if (plan.order.splits > 1) {
      plan.partial_vectors = partial_vectors(config, plan.order.first_raster.height);
    }
    // CTAs in one GPC share its path to L2, which pays only if they ask for the same data.
    plan.spreads = plan.of_b.once && problem.rows <= shape.columns / 8;
  }
  return plan;
}

}  // namespace tilewright::cuda::hopper_gemm
