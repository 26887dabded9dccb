#include "ops/gemm/hopper/skinny/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>

#include "cuda/tensor_map.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

constexpr int kElementBytes = 2;
constexpr int kChunk = 8;             ///< Elements in 16 bytes.
constexpr int kMostTiles = 65535;     ///< Along the grid's second or third axis.
constexpr int kRegisters = 65536;     ///< Of an SM.
constexpr int kReservedBytes = 1024;  ///< Of shared memory, by the system, for each CTA.

// Bytes of b for each SM, fitted to whole decode steps on an H100.
constexpr int kBytesInFlight = 48 * 1024;  ///< More would only lengthen memory's queues.
constexpr int kEarlyBytes = 48 * 1024;     ///< Prefetched: half as much of narrow weights.
constexpr int kHandoffBytes = 64 * 1024;   ///< Still to come when the next kernel is let in.
constexpr int kBytesPerCycle = 11;         ///< A little under what memory delivers.

bool is_aligned(const Matrix& matrix, std::int64_t outer, std::int64_t inner, DType dtype) {
  return matrix.dtype == dtype && inner == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         tma_accepts(outer * size_of(dtype)) && tma_accepts(matrix.batch * size_of(dtype));
}

/// The groups that have rows, if those fall into them at random. The offsets are on the device.
double likely_groups(const GemmProblem& problem) {
  return -problem.batch * std::expm1(-1.0 * problem.rows / problem.batch);
}

/// Low tiles waste less on a, and few groups should need two.
int tile_rows_of(const GemmProblem& problem) {
  if (!problem.grouped) return problem.rows;
  const double mean = 1.0 * problem.rows / problem.batch;
  const double most = std::min<double>(mean + (2 * std::sqrt(mean)), kMaxRows);
  return min(problem.rows, padded_rows(static_cast<int>(most), /*narrow=*/true));
}

/// Rows of tiles: for a grouped GEMM, the most that any offsets could make.
std::int64_t slots_of(const GemmProblem& problem) {
  if (!problem.grouped) return problem.batch;
  const int rows = max(problem.rows, 1);
  return min<std::int64_t>(rows, (rows / max(tile_rows_of(problem), 1)) + problem.batch + 1);
}

double likely_slots(const GemmProblem& problem) {
  if (!problem.grouped) return problem.batch;
  const double groups = likely_groups(problem);
  return std::max(groups, (1.0 * problem.rows / tile_rows_of(problem)) + (groups / 3));
}

int block_k_of(const GemmProblem& problem) {
  return problem.packed() ? packed_block_k(tile_rows_of(problem)) : kBlockK;
}

int k_blocks_of(const GemmProblem& problem, const Operands& operands) {
  return operands.segments * ceil_div(problem.k, block_k_of(problem));
}

/// Of b, in a stage.
int k_block_bytes(Shape shape, const GemmProblem& problem) {
  return shape.columns() * block_k_of(problem) * size_of(problem.b.dtype) /
         (problem.packed() ? 2 : 1);
}

double likely_ctas(Shape shape, const GemmProblem& problem) {
  return likely_slots(problem) * ceil_div(problem.columns, shape.columns()) * shape.splits;
}

int threads_of(Shape shape, const GemmProblem& problem) {
  return 32 * ((4 * shape.consumers) + producer_warps(narrow_gemm::has_narrow_weights(problem)));
}

/// As many as an SM's registers hold.
int ctas_on_an_sm(Shape shape, const GemmProblem& problem) {
  const int registers =
      registers_for(tile_rows_of(problem), narrow_gemm::has_narrow_weights(problem));
  return kRegisters / (threads_of(shape, problem) * registers);
}

/// The CTAs that run at once.
double resident_ctas(Shape shape, const GemmProblem& problem, const Target& target) {
  return std::min<double>(likely_ctas(shape, problem),
                          ctas_on_an_sm(shape, problem) * target.processors);
}

/// Of the SM that gets the most.
double consumers_on_an_sm(Shape shape, const GemmProblem& problem, const Target& target) {
  return shape.consumers * std::ceil(likely_ctas(shape, problem) / target.processors);
}

// A GEMM is split until it has about a CTA for each SM. A large one with few rows is split as far
// as it goes: its short CTAs then fill every SM, and between them read whole rows of b, which
// memory delivers faster. With more rows, their reductions would cost more than that gains.
Shape plain_shape(const GemmProblem& problem, const Target& target, const Operands& operands) {
  constexpr double kLargeBytes = 60e6;
  constexpr double kEnoughSms = 0.8;
  const int k_blocks = k_blocks_of(problem, operands);
  Shape shape;
  const bool is_large =
      problem.rows <= 16 && operands.b_matrices == 1 &&
      likely_ctas(shape, problem) * k_blocks * k_block_bytes(shape, problem) > kLargeBytes;
  while (2 * shape.splits <= std::min({kMaxSplits, k_blocks, target.processors}) &&
         (likely_ctas(shape, problem) < kEnoughSms * target.processors ||
          (is_large && 4 * shape.splits <= k_blocks))) {
    shape.splits *= 2;
  }
  return shape;
}

// Widening takes many warps to keep up with memory, so a GEMM is split for as long as all its CTAs
// can run at once. Where there are too many even whole, consumers share their rows of a.
Shape narrow_shape(const GemmProblem& problem, const Target& target, const Operands& operands) {
  const auto fits = [&](Shape shape) {
    return likely_ctas(shape, problem) <= resident_ctas(shape, problem, target);
  };
  if (!fits({})) {
    const int rows = tile_rows_of(problem);
    if (rows <= (problem.grouped ? 16 : 8)) return {};
    const bool takes_four = rows > 16 && !problem.grouped &&
                            consumers_on_an_sm({.consumers = 4}, problem, target) <=
                                consumers_on_an_sm({.consumers = 2}, problem, target);
    return {.consumers = takes_four ? 4 : 2};
  }
  constexpr int kLeastK = 512;  // Of a split.
  const int depth = k_blocks_of(problem, operands) * block_k_of(problem);
  const int most = std::min({kMaxSplits, depth / kLeastK, target.processors});
  Shape shape;
  while (2 * shape.splits <= most && fits({.splits = 2 * shape.splits})) shape.splits *= 2;
  return shape;
}

/// A CTA's share of shared memory. Half is left for the next kernel, if the registers let it in.
int room_of(Shape shape, const GemmProblem& problem, const Target& target) {
  if (!narrow_gemm::has_narrow_weights(problem)) return (target.shared_memory - kReservedBytes) / 2;
  const auto own =
      static_cast<int>(std::ceil(resident_ctas(shape, problem, target) / target.processors));
  const int shares = 2 * own > ctas_on_an_sm(shape, problem) ? own : 2 * own;
  return ((target.shared_memory + kReservedBytes) / shares) - kReservedBytes;
}

/// Microseconds that an SM's consumers take, when they are as many as fit.
double widening_time(const Plan& plan, const GemmProblem& problem, const Target& target) {
  constexpr double kStep = 0.07, kStepRow = 0.0025;  // For a consumer's 128 values of K.
  constexpr double kOtherFormats = 1.3;              // Than int4.
  const double steps = consumers_on_an_sm(plan, problem, target) *
                       ceil_div(plan.k_blocks(), plan.splits) * plan.block_k / kBlockK;
  return steps * (kStep + (kStepRow * padded_rows(plan.rows, /*narrow=*/true))) *
         (narrow_gemm::is_int4(plan.weights.format) ? 1 : kOtherFormats);
}

SharedLayout lay_out(const Plan& plan, int stages, const GemmProblem& problem) {
  const bool is_narrow = narrow_gemm::has_narrow_weights(problem);
  const int rows = padded_rows(plan.rows, is_narrow);
  const int a_rows = is_narrow ? rows : round_up(plan.rows + (problem.norm.exists() ? 1 : 0), 8);
  SharedLayout layout{.stages = stages,
                      .a_start = is_narrow ? plan.weights.bytes : kBPanelBytes,
                      .panel_bytes = (is_narrow ? 0 : kBPanelBytes) + (a_rows * kPanelRowBytes)};
  layout.stage_bytes = plan.weights.bytes + (plan.block_k / kPanelColumns * layout.panel_bytes);
  layout.sums_start = kBarrierBytes + (stages * layout.stage_bytes);
  const int owned_warps = ceil_div(4 * plan.consumers, plan.splits);
  const int sum_bytes = 4 * rows * (plan.splits + (16 * owned_warps * (plan.splits - 1)));
  // wgmma reads all the padded rows. What it finds there is dropped, but must be the CTA's memory.
  layout.bytes = layout.sums_start + max(sum_bytes, (rows - a_rows) * kPanelRowBytes);
  return layout;
}

void plan_groups(Plan& plan, const GemmProblem& problem) {
  const int row_tiles = ceil_div(problem.rows, plan.rows);
  plan.tiling = {.most_rows = Divisor(plan.rows),
                 .columns = plan.columns() / (problem.gated() ? 2 : 1),
                 .column_tiles = plan.column_tiles.value(),
                 .raster_height = row_tiles,
                 .raster_tiles = Divisor(row_tiles * plan.column_tiles.value()),
                 .k_blocks = plan.k_blocks()};
  plan.early_k_blocks = 0;  // No tile is known before the offsets are.
  const auto slots = static_cast<int>(slots_of(problem));
  plan.scatter = static_cast<int>(slots / std::numbers::phi);
  while (std::gcd(plan.scatter, slots) != 1) ++plan.scatter;
}

}  // namespace

std::string_view layout_refusal(const GemmProblem& problem, const Operands& operands) {
  const DType dtype = problem.a.dtype;
  const bool is_narrow = narrow_gemm::has_narrow_weights(problem);
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16) return "takes float16 or bfloat16";
  if (problem.a_rows != nullptr) return "gathers no rows";
  if (problem.a_scale.data != nullptr || (problem.b_scale.data != nullptr && !is_narrow)) {
    return "takes scales only for narrow weights";
  }
  if (problem.k == 0 || problem.columns == 0 || problem.k % kChunk != 0 ||
      problem.out_columns() % kChunk != 0) {
    return "needs K and the output's width to be multiples of 8";
  }
  const auto has_aligned_rows = [&](const Matrix& matrix) {
    return matrix.data == nullptr || is_aligned(matrix, matrix.row, matrix.column, dtype);
  };
  const Matrix& b = problem.b;
  const bool repeats_rows = (problem.rows > 1 && problem.a.row == 0) || b.column == 0 ||
                            (operands.a_matrices > 1 && problem.a.batch == 0) ||
                            (operands.b_matrices > 1 && b.batch == 0);
  if (repeats_rows || !is_aligned(b, b.column, b.row, b.dtype) || !has_aligned_rows(problem.a) ||
      !has_aligned_rows(problem.out) || !has_aligned_rows(problem.c) ||
      !has_aligned_rows(problem.bias)) {
    return "needs one type throughout, aligned rows, and weights with K contiguous";
  }
  return is_narrow ? narrow_gemm::hopper_refusal(problem) : "";
}

bool fuses_norm(const GemmProblem& problem) {
  const Matrix& weight = problem.norm.weight;
  if (narrow_gemm::has_narrow_weights(problem) &&
      (problem.rows > kMaxNarrowNormRows || problem.packing.order != nullptr)) {
    return false;
  }
  return problem.a.dtype == DType::kBFloat16 &&
         (problem.norm.weight_offset == 0 || problem.norm.weight_offset == 1) &&
         is_aligned(weight, 0, weight.column, DType::kBFloat16);
}

std::string_view size_refusal(Shape shape, const GemmProblem& problem, const Target& target,
                              const Operands& operands) {
  if ((shape.consumers > 1 || problem.grouped) && !narrow_gemm::has_narrow_weights(problem)) {
    return shape.consumers > 1 ? "takes only narrow weights"
                               : "takes groups only of narrow weights";
  }
  const std::int64_t across = ceil_div(problem.columns, shape.columns());
  const std::int64_t slots = slots_of(problem);
  if ((problem.grouped ? max(across, slots) : across * slots) > kMostTiles ||
      across * slots > 1 << 30) {
    return "takes at most 65,535 tiles";
  }
  if (shape.splits > target.processors) return "needs an SM for each split";
  return shape.splits > k_blocks_of(problem, operands) ? "needs a k-block for each split" : "";
}

Shape usual_shape(const GemmProblem& problem, const Target& target, const Operands& operands) {
  return narrow_gemm::has_narrow_weights(problem) ? narrow_shape(problem, target, operands)
                                                  : plain_shape(problem, target, operands);
}

Plan make_plan(Shape shape, const GemmProblem& problem, const Target& target,
               const Operands& operands) {
  Plan plan{shape};
  plan.rows = tile_rows_of(problem);
  plan.column_tiles = Divisor(ceil_div(problem.columns, shape.columns()));
  plan.tiles = static_cast<int>(slots_of(problem) * plan.column_tiles.value());
  plan.block_k = block_k_of(problem);
  plan.segments = operands.segments;
  plan.segment_k_blocks = Divisor(ceil_div(problem.k, plan.block_k));
  const bool is_narrow = narrow_gemm::has_narrow_weights(problem);
  if (is_narrow) {
    plan.weights =
        narrow_gemm::lay_out(problem, shape.columns(), plan.block_k, problem.packing.scale_dtype);
  }

  const double round_bytes =  // For each SM, as each CTA takes one k-block.
      k_block_bytes(shape, problem) * resident_ctas(shape, problem, target) / target.processors;
  const auto k_blocks_in = [&](int bytes) {
    return max(static_cast<int>(std::lround(bytes / round_bytes)), 1);
  };
  plan.early_k_blocks = k_blocks_in(is_narrow ? kEarlyBytes / 2 : kEarlyBytes);
  plan.cycles_apart = static_cast<int>(round_bytes / kBytesPerCycle);
  plan.handoff_k_blocks = k_blocks_in(kHandoffBytes);
  if (problem.grouped) plan_groups(plan, problem);

  // Some of a grouped GEMM's CTAs are always still looking for their tiles.
  const int least = problem.grouped ? 3 : 2;
  const int room = room_of(shape, problem, target) - operands.policy_bytes;
  const int wanted = min(k_blocks_in(kBytesInFlight), ceil_div(plan.k_blocks(), shape.splits));
  plan.shared = lay_out(plan, clamp(wanted, least, kMaxStages), problem);
  while (plan.shared.bytes > room && plan.shared.stages > 2) {
    plan.shared = lay_out(plan, plan.shared.stages - 1, problem);
  }
  return plan;
}

double cost(const Plan& plan, const GemmProblem& problem, const Target& target) {
  constexpr double kStartAndEnd = 0.9;
  constexpr double kByte = 3.2e-7;
  constexpr double kByteFromL2 = 1.7e-7;
  constexpr double kKBlock = 0.2;     // The least that the consumer takes.
  constexpr double kLaterWave = 1.5;  // A CTA's start and end.
  const double ctas = likely_ctas(plan, problem);
  const double column_bytes = 1.0 * plan.segments * narrow_gemm::column_bytes(problem);
  const double matrices = problem.grouped ? likely_groups(problem) : problem.batch;
  const double memory = column_bytes * matrices * problem.columns * kByte;
  if (narrow_gemm::has_narrow_weights(problem)) {
    return kStartAndEnd + std::max(memory, kLaterWave + widening_time(plan, problem, target));
  }
  const double l2 = ctas / plan.splits * column_bytes * (plan.columns() + plan.rows) * kByteFromL2;
  const double waves = ctas / resident_ctas(plan, problem, target);
  const double chain =
      (waves * ceil_div(plan.k_blocks(), plan.splits) * kKBlock) + ((waves - 1) * kLaterWave);
  return kStartAndEnd + std::max({memory, l2, chain});
}

Params make_params(const Plan& plan, const GemmProblem& problem, const Operands& operands) {
  const auto describe = [&](const Matrix& matrix, const std::array<TensorMapAxis, 4>& axes) {
    return make_tensor_map(reinterpret_cast<std::uintptr_t>(matrix.data), problem.k, axes);
  };
  const Matrix& a = problem.a;
  const Matrix& b = problem.b;
  const int sides = problem.gated() ? 2 : 1;
  const std::int64_t column_bytes = b.column * size_of(b.dtype);
  const std::int64_t segment_bytes = operands.segments > 1 ? problem.k * kElementBytes : 0;
  const std::int64_t in_run = column_bytes * (problem.gated() ? problem.gate_column(1) : 1);
  const std::array<TensorMapAxis, 4> axes_of_b{
      {{kChunk, in_run, kChunk},
       {sides, problem.gated() ? column_bytes * problem.up_column(0) : 0, sides},
       {problem.out_columns() / kChunk, kChunk * in_run, plan.columns() / kChunk / sides},
       {operands.b_matrices, b.batch * size_of(b.dtype)}}};

  Params params{plan, problem, 1.0F / static_cast<float>(problem.k)};
  params.problem.alpha = narrow_gemm::alpha_of(problem);
  params.a = describe(a, {{{problem.rows, a.row * kElementBytes, plan.rows},
                           {operands.segments, segment_bytes},
                           {operands.a_matrices, a.batch * kElementBytes}}});
  if (narrow_gemm::has_narrow_weights(problem)) {
    params.b = make_tensor_map(
        reinterpret_cast<std::uintptr_t>(b.data), narrow_gemm::column_bytes(problem), axes_of_b,
        /*fetched_bytes=*/128,
        /*element_bytes=*/1, {.bytes = narrow_gemm::code_bytes(plan.weights.format, plan.block_k)});
    params.tables = narrow_gemm::describe_tables(problem, plan.weights, operands.b_matrices);
  } else {
    params.b = describe(b, axes_of_b);
    if (problem.norm.exists()) params.norm = describe(problem.norm.weight, {});
  }
  return params;
}

LaunchShape launch_shape(const Plan& plan, const GemmProblem& problem) {
  const int across = problem.grouped ? plan.column_tiles.value() : plan.tiles;
  return {.grid = dim3(plan.splits, across, plan.tiles / across),
          .threads = threads_of(plan, problem),
          .shared_bytes = plan.shared.bytes,
          .cluster = plan.splits,
          .pdl = true};
}

}  // namespace tilewright::cuda::skinny_gemm
