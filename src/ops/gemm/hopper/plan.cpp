#include "ops/gemm/hopper/plan.h"

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/argument.h"
#include "ops/gemm/hopper/cost.h"
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/hopper/shapes.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

constexpr int kLineBytes = 128;
constexpr int kReservedBytes = 1024;       ///< Of shared memory, by the system, for each block.
constexpr int kRowsLostInATile = 48;       ///< What a tile costs beside its own rows.
constexpr double kLoadMicroseconds = 0.8;  ///< From memory to a stage, on an idle card.
constexpr double kHeadStartMicroseconds = 0.8;  ///< Of the parts that hand their sums over.

void choose_epilogue(const GemmProblem& problem, Plan& plan) {
  plan.out_is_aligned = has_aligned_output(problem);
  plan.plain = plan.shape.turned || has_plain_output(problem);
  const auto by_line = [](const OperandScale& scale) {
    return is_left_over(scale) && scale.line != 0;
  };
  plan.has_line_terms = by_line(problem.a_scale) || by_line(problem.b_scale) ||
                        problem.bias.data != nullptr || problem.row_weights != nullptr;
  plan.has_narrow_scales = problem.a_scale.bytes < 4 || problem.b_scale.bytes < 4;
  plan.has_factor = !plan.has_line_terms && (problem.alpha != 1 || is_left_over(problem.a_scale) ||
                                             is_left_over(problem.b_scale));
  plan.has_value_terms =
      problem.c.data != nullptr || (problem.activation != Activation::kNone && !problem.gated());
}

/// Tiles that are lower than the shape allows may fill a round that would be partly empty. Each
/// shape tries the heights down to the next shape's.
int most_rows(const Shape& shape, const GemmProblem& problem, const Tiling& tiling, int workers) {
  if (problem.grouped || (shape.small() && !shape.turned) || shape.splits > 1) return shape.rows;
  int best = shape.rows;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (int rows = shape.rows; rows > shape.rows - kPiece; rows -= tiling.row_step) {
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

/// An early prefetch pays where few workers ask for the same lines, or where a grouped product has
/// yet to read its offsets. Too long a one holds up the first loads.
void choose_prefetches(const GemmProblem& problem, Plan& plan) {
  const int early_blocks = clamp(plan.tiling.blocks / 4, 4, 8);
  if (problem.grouped) {
    plan.of_a.early_blocks = plan.tiling.column_tiles == 1 ? early_blocks : 0;
    plan.of_b.once = problem.rows / problem.batch < kStripRows;
    plan.of_b.early_blocks = problem.rows / problem.batch < kPiece ? early_blocks : 4;
    return;
  }
  const bool turned = plan.shape.turned;
  const int readers = turned ? plan.tiling.column_tiles : plan.tiling.row_tiles(problem.rows);
  if (readers == 1 && (problem.batch == 1 || (turned ? problem.a : problem.b).batch != 0)) {
    Reading& weights = turned ? plan.of_a : plan.of_b;
    weights.once = true;
    weights.early_blocks = early_blocks;
  }
}

/// The blocks of a cluster take the boxes of a in turn.
void choose_boxes(const GemmProblem& problem, Plan& plan) {
  const int height = problem.grouped ? 0 : plan.tiling.height(problem.rows);
  const int rows = min(height, problem.rows);
  const int own_rows = plan.shape.cluster == 1 ? rows : round_up(ceil_div(rows, 2), 8);
  plan.of_a = {Factor::a(problem).boxing(problem.grouped ? plan.shape.rows / 4 : own_rows, height)};
  plan.of_b = {Factor::b(problem).boxing(plan.shape.columns, plan.shape.columns)};
}

/// If every SM asked for all its stages at once, the first blocks of late starters, and the block
/// scales, would queue behind the others. A few long blocks cover the wait for the next ones.
int opening_blocks(const Plan& plan, const GemmProblem& problem) {
  const double blocks = std::ceil(kLoadMicroseconds / block_microseconds(plan, problem));
  const int most = min(has_block_scales(problem) ? 4 : 3, plan.shared.stages - 1);
  const bool pays = !plan.of_a.once && !plan.of_b.once && blocks <= most;
  return pays ? static_cast<int>(blocks) : plan.tiling.blocks;
}

SharedLayout lay_out(const Plan& plan, const GemmProblem& problem, const Target& target) {
  const Config config = config_for(plan.shape, problem);
  const int rows =
      min(problem.grouped ? plan.shape.rows : plan.tiling.height(problem.rows), problem.rows);
  // wgmma may read rows of a past these. They lie in the same stage, and their sums are dropped.
  const int a_bytes = round_up(round_up(rows, plan.of_a.box_lines.value()), 8) * kLineBytes;
  // A consumer stages one piece in fp32, or up to two in 16 bits. Low tiles need only some strips.
  const bool stages_all = plan.shape.turned || (is_fp8(problem.a.dtype) && !plan.shape.small());
  const int strips = stages_all ? 4 : min(ceil_div(rows, kStripRows), 4);
  SharedLayout layout{
      .a_bytes = a_bytes,
      .stage_bytes = a_bytes + (plan.shape.columns * kLineBytes),
      .staging_bytes = strips * kStripBytes * (plan.plain ? config.staged_pieces() : 2),
      .consumers = plan.shape.consumers()};
  const auto stages_in = [&](int bytes) {
    return min((bytes - layout.bytes()) / layout.stage_bytes, kMaxStages);
  };

  // Half is left for the next launch, unless the rest is too little to cover memory's latency.
  const int in_half = stages_in((target.shared_memory - kReservedBytes) / 2);
  const bool leaves_half =
      config.leaves_registers(layout.consumers) && !problem.grouped && in_half >= 6;
  layout.stages = leaves_half ? in_half : stages_in(target.shared_memory);
  return layout;
}

/// Sets the order and the number of workers.
void deal(Plan& plan, const GemmProblem& problem, int most_workers) {
  const Divisor product_tiles(plan.tiling.count(problem.rows));
  const int tiles = problem.batch * product_tiles.value();
  const int left_over = tiles % most_workers;
  const int blocks = plan.tiling.blocks;
  const int parts =
      left_over == 0 ? 1 : min(min(plan.shape.splits, most_workers / left_over), blocks / 2);
  if (parts <= 1) {
    plan.order = {.product_tiles = product_tiles, .whole = tiles};
    // No more than it takes to end in as many rounds.
    plan.workers = ceil_div(tiles, ceil_div(tiles, most_workers));
    return;
  }

  const Config config = config_for(plan.shape, problem);
  const int height = plan.tiling.height(problem.rows);
  const double head_start = kHeadStartMicroseconds / block_microseconds(plan, problem);
  const auto part_blocks = static_cast<int>(std::lround((blocks - head_start) / parts));
  plan.order = {.product_tiles = product_tiles,
                .whole = tiles - left_over,
                .split = left_over,
                .parts = parts,
                .part_blocks = clamp(part_blocks, 1, blocks / parts)};
  plan.workers = min(plan.order.items(), most_workers);
  // A warp holds 16 x 64 values of each piece.
  plan.part_vectors =
      config.transposes() ? height / 8 : 8 * (config.small() ? 1 : 2 * ceil_div(height, 128));
}

}  // namespace

Plan make_plan(const Shape& shape, const GemmProblem& problem, const Target& target) {
  const Config config = config_for(shape, problem);
  const bool transposed = Factor::a(problem).transposed();
  const int columns = shape.columns * shape.cluster;
  Plan plan{.shape = shape,
            .tiling = {.row_step = transposed ? kPiece : config.row_step(),
                       .columns = columns,
                       .column_tiles = ceil_div(problem.columns, columns),
                       .blocks = ceil_div(problem.depth, config.block_depth())}};
  const int most_workers = target.processors / shape.cluster;
  plan.tiling.most_rows = Divisor(most_rows(shape, problem, plan.tiling, most_workers));
  plan.tiling.band = min(shape.band(), plan.tiling.row_tiles(problem.rows));
  plan.tiling.band_tiles = Divisor(plan.tiling.band * plan.tiling.column_tiles);
  choose_epilogue(problem, plan);
  choose_boxes(problem, plan);
  choose_prefetches(problem, plan);
  plan.shared = lay_out(plan, problem, target);
  plan.opening_blocks = opening_blocks(plan, problem);

  if (problem.grouped) {
    const int most_tiles = plan.tiling.count(problem.rows) +
                           (min(problem.batch, problem.rows) * plan.tiling.column_tiles);
    plan.workers = min(most_tiles, most_workers);
  } else {
    deal(plan, problem, most_workers);
    plan.order.first_band = {.items = min(plan.tiling.band_tiles.value(), plan.order.whole),
                             .band = Divisor(plan.tiling.band),
                             .rows = problem.rows,
                             .height = plan.tiling.height(problem.rows)};
    // Blocks in one GPC share its way to L2, which pays only if they ask for the same lines.
    plan.spreads = plan.of_b.once && problem.rows <= shape.columns / 8;
  }
  return plan;
}

}  // namespace tilewright::cuda::hopper_gemm
