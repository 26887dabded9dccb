#include "ops/gemm/hopper/skinny/plan.h"

#include <algorithm>
#include <cstdint>

#include "cuda/knob.h"
#include "cuda/tensor_map.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

constexpr int kElementBytes = 2;
constexpr int kChunk = 8;             ///< Elements in 16 bytes.
constexpr int kReservedBytes = 1024;  ///< Of shared memory, by the system, for each CTA.
constexpr int kMostWorkers = 65535;   ///< Along the grid's second axis.

// Of the whole card.
constexpr double kBytesPerCycle = 1750;

bool is_aligned(const Matrix& matrix, std::int64_t outer, std::int64_t inner, DType dtype) {
  return matrix.dtype == dtype && inner == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         tma_accepts(outer * kElementBytes) && tma_accepts(matrix.batch * kElementBytes);
}

int k_blocks_of(const Shape& shape, const GemmProblem& problem, const Operands& operands) {
  return operands.segments * ceil_div(problem.k, shape.block_k());
}

/// The tiles are as narrow as still gives each worker the same number. A cluster takes only one.
void choose_tiles(const GemmProblem& problem, const Target& target, Plan& plan) {
  const int widest = plan.shape.subtiles * kSubtile;
  const int most_workers = max(target.processors / plan.shape.splits, 1);
  const int waves = ceil_div(problem.batch * ceil_div(problem.columns, widest), most_workers);
  const int column_tiles = waves * most_workers / problem.batch;
  plan.width =
      round_up(ceil_div(problem.columns, column_tiles), problem.gated() ? 2 * kChunk : kChunk);
  plan.column_tiles = Divisor(ceil_div(problem.columns, plan.width));
  plan.tiles = problem.batch * plan.column_tiles.value();
  plan.workers = plan.shape.splits > 1 ? plan.tiles : ceil_div(plan.tiles, waves);
}

SharedLayout lay_out(const Plan& plan, const GemmProblem& problem, int room) {
  SharedLayout layout{.b_bytes = plan.width * kPanelRowBytes,
                      .sums_pitch = plan.width + 4,
                      .sums_rows = ceil_div(problem.rows, plan.shape.splits)};
  const int a_rows = round_up(problem.rows + (problem.norm.exists() ? 1 : 0), 8);
  layout.panel_bytes = layout.b_bytes + (a_rows * kPanelRowBytes);
  layout.stage_bytes = plan.shape.panels() * layout.panel_bytes;

  // wgmma reads whole subtiles of b, and up to 64 rows of a. What it finds past the real ones gives
  // results that are dropped, but must lie in the CTA's memory.
  const int reach = max(plan.shape.subtiles * kSubtile, plan.width + round_up(problem.rows, 32));
  const int tail = max(plan.shape.splits * layout.sums_rows * layout.sums_pitch * 4,
                       (reach * kPanelRowBytes) - layout.panel_bytes);
  const int in_flight = knob("K_FLIGHT", 96) * 1024 / (plan.shape.panels() * layout.b_bytes);
  layout.stages =
      clamp(min((room - kBarrierBytes - tail) / layout.stage_bytes, in_flight), 2, kMaxStages);
  layout.sums_start = kBarrierBytes + (layout.stages * layout.stage_bytes);
  layout.bytes = layout.sums_start + tail;
  return layout;
}

}  // namespace

std::string_view layout_refusal(const GemmProblem& problem, const Operands& operands) {
  const DType dtype = problem.a.dtype;
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16) return "takes float16 or bfloat16";
  if (problem.a_scale.data != nullptr || problem.b_scale.data != nullptr) return "takes no scales";
  if (problem.k < kChunk || problem.columns == 0 || problem.out_columns() % kChunk != 0) {
    return "needs K of at least 8, and an output whose width is a multiple of 8";
  }
  const auto has_aligned_rows = [&](const Matrix& matrix) {
    return matrix.data == nullptr || is_aligned(matrix, matrix.row, matrix.column, dtype);
  };
  const bool repeats_rows = (problem.rows > 1 && problem.a.row == 0) || problem.b.column == 0 ||
      (operands.a_matrices > 1 && problem.a.batch == 0) || (operands.b_matrices > 1 && problem.b.batch == 0);
  if (repeats_rows || !is_aligned(problem.b, problem.b.column, problem.b.row, dtype) ||
      !has_aligned_rows(problem.a) || !has_aligned_rows(problem.out) ||
      !has_aligned_rows(problem.c) || !has_aligned_rows(problem.bias)) {
    return "needs one type throughout, aligned rows, and weights with K contiguous";
  }
  return {};
}

bool fuses_norm(const GemmProblem& problem) {
  const Matrix& weight = problem.norm.weight;
  return problem.a.dtype == DType::kBFloat16 &&
         is_aligned(weight, 0, weight.column, DType::kBFloat16);
}

bool has_work_for(const Shape& shape, const GemmProblem& problem, const Operands& operands) {
  const int k_blocks = k_blocks_of(shape, problem, operands);
  const std::int64_t tiles = std::int64_t{problem.batch} * ceil_div(problem.columns, kSubtile);
  return (shape.splits - 1) * ceil_div(k_blocks, shape.splits) < k_blocks &&
         (shape.splits == 1 || tiles < kMostWorkers / 2);
}

Plan make_plan(const Shape& shape, const GemmProblem& problem, const Target& target,
               const Operands& operands) {
  Plan plan{.shape = shape,
            .segments = operands.segments,
            .segment_k_blocks = Divisor(ceil_div(problem.k, shape.block_k())),
            .split_k_blocks = ceil_div(k_blocks_of(shape, problem, operands), shape.splits)};
  choose_tiles(problem, target, plan);
  const int half = (target.shared_memory - kReservedBytes) / 2;
  plan.shared = lay_out(plan, problem, min(half, knob("K_ROOM", 200) * 1024) - operands.policy_bytes);

  // One k-block of every CTA.
  const double round_bytes = 1.0 * plan.workers * shape.splits * shape.panels() * plan.shared.b_bytes;
  plan.early_k_blocks = static_cast<int>(knob("K_MB", 12) * 1e6 / round_bytes + 0.5);
  plan.cycles_apart = static_cast<int>(round_bytes / kBytesPerCycle * knob("K_PACE", 100) / 100);
  plan.handoff_k_blocks = max(1, static_cast<int>(knob("K_LEAD", 6) * 1e6 / round_bytes + 0.5));
  plan.k_early = knob("K_EARLY", 0);
  plan.k_policy = knob("K_POLICY", 0);
  return plan;
}

double cost(const Plan& plan, const GemmProblem& problem, const Target& target) {
  constexpr double kByte = 3.2e-7;
  constexpr double kByteFromL2 = 2.0e-7;
  constexpr double kKBlock = 0.11;
  constexpr double kStartAndEnd = 1.0;
  constexpr double kExchange = 0.2;
  const Shape& shape = plan.shape;
  const double k_bytes = 1.0 * plan.segments * problem.k * kElementBytes;
  const double memory = k_bytes * problem.batch * problem.columns * kByte;
  const double l2 = k_bytes * plan.tiles * (plan.width + problem.rows) * kByteFromL2;
  const int waves = ceil_div(plan.tiles * shape.splits, target.processors);
  const double chain = waves * plan.split_k_blocks * kKBlock * (1 + problem.rows / 48.0);
  return kStartAndEnd + std::max({memory, l2, chain}) + (0.1 * (chain + l2)) +
         (shape.splits > 1 ? kExchange + 0.02 * shape.splits : 0);
}

Params make_params(const Plan& plan, const GemmProblem& problem, const Operands& operands) {
  const auto describe = [&](const Matrix& matrix, const std::array<TensorMapAxis, 4>& axes) {
    return make_tensor_map(reinterpret_cast<std::uintptr_t>(matrix.data), problem.k, axes, knob("K_FETCH", 128));
  };
  const Matrix& a = problem.a;
  const Matrix& b = problem.b;
  const int halves = problem.gate.layout == Gate::Layout::kHalves ? 2 : 1;
  const std::int64_t column_bytes = b.column * kElementBytes;
  const std::int64_t segment_bytes = operands.segments > 1 ? problem.k * kElementBytes : 0;

  Params params{plan, problem};
  params.a = describe(a, {{{problem.rows, a.row * kElementBytes, problem.rows},
                           {operands.segments, segment_bytes},
                           {operands.a_matrices, a.batch * kElementBytes}}});
  params.b = describe(b, {{{problem.columns / halves, column_bytes, plan.width / halves},
                           {halves, halves > 1 ? column_bytes * problem.out_columns() : 0, halves},
                           {operands.b_matrices, b.batch * kElementBytes}}});
  if (problem.norm.exists()) params.norm = describe(problem.norm.weight, {});
  return params;
}

LaunchShape launch_shape(const Plan& plan) {
  return {.grid = dim3(plan.shape.splits, plan.workers),
          .threads = kThreads,
          .shared_bytes = plan.shared.bytes,
          .cluster = plan.shape.splits,
          .spreads = knob("K_SPREAD", 1) != 0,
          .pdl = true};
}

}  // namespace tilewright::cuda::skinny_gemm
