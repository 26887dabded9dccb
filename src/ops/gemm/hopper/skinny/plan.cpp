#include "ops/gemm/hopper/skinny/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/tensor_map.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

constexpr int kElementBytes = 2;
constexpr int kChunk = 8;          ///< Elements in 16 bytes.
constexpr int kMostTiles = 65535;  ///< Along the grid's second axis.
constexpr int kKBlockBytes = kPanels * kBPanelBytes;
constexpr int kReservedBytes = 1024;  ///< Of shared memory, by the system, for each CTA.

// Bytes of b for each SM, fitted to whole decode steps on an H100.
constexpr int kBytesInFlight = 48 * 1024;  ///< More would only lengthen memory's queues.
constexpr int kEarlyBytes = 48 * 1024;     ///< Prefetched.
constexpr int kHandoffBytes = 64 * 1024;   ///< Still to come when the next kernel is let in.
constexpr int kBytesPerCycle = 11;         ///< A little under what memory delivers.

bool is_aligned(const Matrix& matrix, std::int64_t outer, std::int64_t inner, DType dtype) {
  return matrix.dtype == dtype && inner == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         tma_accepts(outer * kElementBytes) && tma_accepts(matrix.batch * kElementBytes);
}

int k_blocks_of(const GemmProblem& problem, const Operands& operands) {
  return operands.segments * ceil_div(problem.k, kBlockK);
}

std::int64_t tiles_of(const GemmProblem& problem) {
  return std::int64_t{problem.batch} * ceil_div(problem.columns, kTileColumns);
}

/// The CTAs that run at once.
int resident_ctas(const Plan& plan, const GemmProblem& problem, const Target& target) {
  const int on_each_sm = 65536 / (kThreads * registers_for(padded_rows(problem.rows)));
  return min(plan.tiles * plan.splits, on_each_sm * target.processors);
}

SharedLayout lay_out(int splits, int stages, const GemmProblem& problem) {
  const int a_rows = round_up(problem.rows + (problem.norm.exists() ? 1 : 0), 8);
  const int rows = padded_rows(problem.rows);
  SharedLayout layout{.stages = stages, .panel_bytes = kBPanelBytes + (a_rows * kPanelRowBytes)};
  layout.sums_start = kBarrierBytes + (stages * kPanels * layout.panel_bytes);
  const int sum_bytes = 4 * rows * (splits + (16 * (splits == 2 ? 2 : splits - 1)));
  // wgmma reads all the padded rows. What it finds there is dropped, but must be the CTA's memory.
  layout.bytes = layout.sums_start + max(sum_bytes, (rows - a_rows) * kPanelRowBytes);
  return layout;
}

}  // namespace

std::string_view layout_refusal(const GemmProblem& problem, const Operands& operands) {
  const DType dtype = problem.a.dtype;
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16) return "takes float16 or bfloat16";
  if (problem.a_scale.data != nullptr || problem.b_scale.data != nullptr) return "takes no scales";
  if (problem.k == 0 || problem.columns == 0 || problem.k % kChunk != 0 ||
      problem.out_columns() % kChunk != 0) {
    return "needs K and the output's width to be multiples of 8";
  }
  const auto has_aligned_rows = [&](const Matrix& matrix) {
    return matrix.data == nullptr || is_aligned(matrix, matrix.row, matrix.column, dtype);
  };
  const bool repeats_rows = (problem.rows > 1 && problem.a.row == 0) || problem.b.column == 0 ||
                            (operands.a_matrices > 1 && problem.a.batch == 0) ||
                            (operands.b_matrices > 1 && problem.b.batch == 0);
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
         (problem.norm.weight_offset == 0 || problem.norm.weight_offset == 1) &&
         is_aligned(weight, 0, weight.column, DType::kBFloat16);
}

std::string_view size_refusal(int splits, const GemmProblem& problem, const Target& target,
                              const Operands& operands) {
  if (tiles_of(problem) > kMostTiles) return "takes at most 65,535 tiles";
  if (splits > target.processors) return "needs an SM for each split";
  return splits > k_blocks_of(problem, operands) ? "needs 128 of K for each split" : "";
}

// A GEMM is split until it has about a CTA for each SM. A large one with few rows is split as far
// as it goes: its short CTAs then fill every SM, and between them read whole rows of b, which
// memory delivers faster. With more rows, their reductions would cost more than that gains.
int usual_splits(const GemmProblem& problem, const Target& target, const Operands& operands) {
  constexpr double kLargeBytes = 60e6;
  constexpr double kEnoughSms = 0.8;
  const int k_blocks = k_blocks_of(problem, operands);
  const auto tiles = static_cast<double>(tiles_of(problem));
  const bool is_large = padded_rows(problem.rows) == 16 && operands.b_matrices == 1 &&
                        tiles * k_blocks * kKBlockBytes > kLargeBytes;
  int splits = 1;
  while (
      2 * splits <= std::min({kMaxSplits, k_blocks, target.processors}) &&
      (tiles * splits < kEnoughSms * target.processors || (is_large && 4 * splits <= k_blocks))) {
    splits *= 2;
  }
  return splits;
}

Plan make_plan(int splits, const GemmProblem& problem, const Target& target,
               const Operands& operands) {
  Plan plan{.splits = splits,
            .column_tiles = Divisor(ceil_div(problem.columns, kTileColumns)),
            .tiles = static_cast<int>(tiles_of(problem)),
            .segments = operands.segments,
            .segment_k_blocks = Divisor(ceil_div(problem.k, kBlockK))};
  const double round_bytes =  // For each SM, as each CTA takes one k-block.
      1.0 * kKBlockBytes * resident_ctas(plan, problem, target) / target.processors;
  const auto k_blocks_in = [&](int bytes) {
    return max(static_cast<int>(std::lround(bytes / round_bytes)), 1);
  };
  plan.early_k_blocks = k_blocks_in(kEarlyBytes);
  plan.cycles_apart = static_cast<int>(round_bytes / kBytesPerCycle);
  plan.handoff_k_blocks = k_blocks_in(kHandoffBytes);

  // Half of shared memory is left for the next kernel.
  const int room = ((target.shared_memory - kReservedBytes) / 2) - operands.policy_bytes;
  const int wanted = min(k_blocks_in(kBytesInFlight), ceil_div(plan.k_blocks(), splits));
  plan.shared = lay_out(splits, clamp(wanted, 2, kMaxStages), problem);
  while (plan.shared.bytes > room && plan.shared.stages > 2) {
    plan.shared = lay_out(splits, plan.shared.stages - 1, problem);
  }
  return plan;
}

double cost(const Plan& plan, const GemmProblem& problem, const Target& target) {
  constexpr double kStartAndEnd = 0.9;
  constexpr double kByte = 3.2e-7;
  constexpr double kByteFromL2 = 1.7e-7;
  constexpr double kKBlock = 0.2;     // The least that the consumer takes.
  constexpr double kLaterWave = 1.5;  // A CTA's start and end.
  const double k_bytes = 1.0 * plan.segments * problem.k * kElementBytes;
  const double memory = k_bytes * problem.batch * problem.columns * kByte;
  const double l2 = k_bytes * plan.tiles * (kTileColumns + problem.rows) * kByteFromL2;
  const double waves = 1.0 * plan.tiles * plan.splits / resident_ctas(plan, problem, target);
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
  const std::int64_t column_bytes = b.column * kElementBytes;
  const std::int64_t segment_bytes = operands.segments > 1 ? problem.k * kElementBytes : 0;

  const std::int64_t in_run = column_bytes * (problem.gated() ? problem.gate_column(1) : 1);

  Params params{plan, problem, 1.0F / static_cast<float>(problem.k)};
  params.a = describe(a, {{{problem.rows, a.row * kElementBytes, problem.rows},
                           {operands.segments, segment_bytes},
                           {operands.a_matrices, a.batch * kElementBytes}}});
  params.b = describe(
      b, {{{kChunk, in_run, kChunk},
           {sides, problem.gated() ? column_bytes * problem.up_column(0) : 0, sides},
           {problem.out_columns() / kChunk, kChunk * in_run, kTileColumns / kChunk / sides},
           {operands.b_matrices, b.batch * kElementBytes}}});
  if (problem.norm.exists()) params.norm = describe(problem.norm.weight, {});
  return params;
}

LaunchShape launch_shape(const Plan& plan) {
  return {.grid = dim3(plan.splits, plan.tiles),
          .threads = kThreads,
          .shared_bytes = plan.shared.bytes,
          .cluster = plan.splits,
          .pdl = true};
}

}  // namespace tilewright::cuda::skinny_gemm
