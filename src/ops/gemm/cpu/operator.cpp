// The CPU's GEMM operators. Each cuts the output into tiles of its own size, which threads take
// from a tile counter as they come free.
#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/gemm/cpu/tile.h"
#include "ops/gemm/op.h"

namespace tilewright::cpu {
namespace {

/// Every instruction set's panels divide this many columns.
constexpr int kColumnUnit = kMaxPanelRows;

constexpr std::array kTilings{
    Tiling{.rows = 24, .columns = 768, .k = 1024},
    Tiling{.rows = 96, .columns = 384, .k = 512},
    Tiling{.rows = 192, .columns = 384, .k = 256},
    Tiling{.rows = 384, .columns = 192, .k = 128},
};
static_assert(std::ranges::all_of(kTilings, [](const Tiling& tiling) {
  return tiling.rows <= kMaxGemmTileRows && tiling.columns <= kMaxTileColumns &&
         tiling.k <= kMaxTileK && tiling.k % kScaleBlock == 0 &&
         tiling.columns % (2 * kColumnUnit) == 0;
}));

double steps(const GemmProblem& problem) {
  const double copies = problem.grouped ? 1 : problem.batch;
  return copies * problem.rows * problem.columns * (problem.k + 1);
}

/// GEMMs or groups that have rows. The host does not read offsets to plan, so this is a bound.
double busy_groups(const GemmProblem& problem) {
  return problem.grouped ? max(1, min(problem.batch, problem.rows)) : problem.batch;
}

double rows_in_a_group(const GemmProblem& problem) {
  return problem.grouped ? problem.rows / busy_groups(problem) : problem.rows;
}

/// Columns of the output in a tile. Wide tiles convert `a` least often, but threads need equal
/// shares.
int tile_columns_for(const GemmProblem& problem, const Tiling& tiling, int threads) {
  const int columns = problem.out_columns();
  const double row_tiles = busy_groups(problem) * std::ceil(rows_in_a_group(problem) / tiling.rows);
  int tiles = ceil_div(columns, problem.gated() ? tiling.columns / 2 : tiling.columns);
  if (row_tiles * tiles < 4.0 * threads) tiles = round_up(tiles, threads);
  return round_up(ceil_div(columns, tiles), kColumnUnit);
}

/// Takes tiles until none is left. Numbers only rise, so each thread passes over the groups once.
void work(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
          int tile_columns, std::atomic<std::int64_t>& tile_counter, float* scratch) {
  const int columns = problem.out_columns();
  std::int64_t number = tile_counter++;
  std::int64_t first = 0;
  Range rows{.begin = 0, .end = problem.grouped ? 0 : problem.rows};
  for (int batch = 0; batch < problem.batch; ++batch) {
    if (problem.grouped) rows = problem.groups().rows_of(batch);
    const std::int64_t row_tiles = ceil_div(rows.size(), tiling.rows);
    const std::int64_t end = first + (row_tiles * ceil_div(columns, tile_columns));
    for (; number < end; number = tile_counter++) {
      // Neighbouring tiles share their columns of b, which then come from memory once.
      const int row = rows.begin + (static_cast<int>((number - first) % row_tiles) * tiling.rows);
      const int column = static_cast<int>((number - first) / row_tiles) * tile_columns;
      compute(problem, kernels, tiling,
              {.batch = batch,
               .rows = {.begin = row, .end = min(rows.end, row + tiling.rows)},
               .columns = {.begin = column, .end = min(columns, column + tile_columns)}},
              scratch);
    }
    first = end;
  }
}

void clear_rows_past_groups(const GemmProblem& problem) {
  const int used = problem.groups().end_of(problem.batch - 1);
  const Matrix& out = problem.out;
  const int size = size_of(out.dtype);
  const int run = out.column == 1 ? problem.out_columns() : 1;
  for (int row = used; row < problem.rows; ++row) {
    for (int column = 0; column < problem.out_columns(); column += run) {
      std::fill_n(static_cast<std::byte*>(out.data) + (out.offset(0, row, column) * size),
                  std::int64_t{run} * size, std::byte{0});
    }
  }
}

class GemmOperator final : public Operator<GemmProblem> {
 public:
  GemmOperator(const InstructionSet& set, const Tiling& tiling)
      : Operator({.name = "cpu." + std::string(set.name) + "." + std::to_string(tiling.rows) + "x" +
                          std::to_string(tiling.columns) + "x" + std::to_string(tiling.k),
                  .backend = Backend::kCpu,
                  .tile_rows = tiling.rows,
                  .tile_columns = tiling.columns,
                  .tile_depth = tiling.k,
                  .features = kAllFeatures}),
        set_(set),
        kernels_(set.kernels_with<GemmLoops>()),
        tiling_(tiling) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& /*problem*/,
                                         const Target& /*target*/) const override {
    return set_.refusal();
  }

  /// Operators differ in their results' last bits, so the number of threads must not change which
  /// wins.
  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    constexpr double kCyclesPerMicrosecond = 3000;
    const double rows = rows_in_a_group(problem);
    const double columns = problem.columns;
    const double k = problem.k;
    const bool dots = b_is_k_major(problem);

    // In cycles. A conversion pays for each element, and for each run of them that it starts.
    const auto conversion = [](double run) { return 0.3 + (60 / run); };
    const double a = rows * k * std::ceil(columns / tiling_.columns) * conversion(tiling_.k);
    const double b = columns * k * std::ceil(rows / tiling_.rows) *
                     (dots ? conversion(tiling_.k) : 0.3 + conversion(tiling_.columns));
    const double reductions = dots ? 3 * rows * columns * std::ceil(k / tiling_.k) : 0;
    const double arithmetic = rows * columns * (k + 1) / (2.0 * kernels_.lanes);
    return busy_groups(problem) * (a + b + reductions + arithmetic) /
           (kCyclesPerMicrosecond * target.processors);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& target) const override {
    return (threads_for(steps(problem), target) * scratch_floats(problem, tiling_) *
            sizeof(float)) +
           kCacheLine;
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    if (problem.grouped) clear_rows_past_groups(problem);
    const int threads = threads_for(steps(problem), launch.target);
    const std::size_t floats = scratch_floats(problem, tiling_);
    float* scratch = aligned_floats(launch.workspace, threads * floats);
    const int tile_columns = tile_columns_for(problem, tiling_, threads);
    std::atomic<std::int64_t> tile_counter = 0;
#pragma omp parallel num_threads(threads) default(none) \
    shared(problem, tile_columns, tile_counter, scratch, floats)
    work(problem, kernels_, tiling_, tile_columns, tile_counter,
         scratch + (omp_get_thread_num() * floats));
  }

 private:
  InstructionSet set_;
  GemmKernels kernels_;
  Tiling tiling_;
};

}  // namespace

void add_operators(OperatorList<GemmProblem>& list) {
  for (const InstructionSet& set : instruction_sets()) {
    for (const Tiling& tiling : kTilings)
      list.push_back(std::make_unique<GemmOperator>(set, tiling));
  }
}

}  // namespace tilewright::cpu
