// Cuts an attention problem into tiles, and deals them to threads as those come free.
#include <omp.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <string_view>

#include "core/floats.h"
#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/attention/cpu/tile.h"
#include "ops/attention/op.h"

namespace tilewright::cpu {
namespace {

/// Query rows in all requests and heads.
double total_rows(const AttentionProblem& problem) {
  const double copies = problem.layout == KvLayout::kDense ? problem.batch : 1;
  return copies * problem.heads * problem.q_rows;
}

double steps(const AttentionProblem& problem) {
  return total_rows(problem) * (problem.kv_rows + 1) * (problem.dim + problem.value_dim);
}

/// Tall tiles convert K and V least often, but every thread needs a few tiles.
int tile_rows_for(const AttentionProblem& problem, int threads) {
  int rows = kMaxTileRows;
  while (threads > 1 && rows > kMaxPanelRows && total_rows(problem) < 4.0 * threads * rows)
    rows /= 2;
  return rows;
}

/// Takes tiles until none is left. Tickets only rise, so each thread passes over the requests once.
void work(const AttentionProblem& problem, const AttentionKernels& kernels, std::int64_t tile_rows,
          std::atomic<std::int64_t>& tickets, float* scratch) {
  std::int64_t ticket = tickets++;
  std::int64_t first = 0;
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Request request = problem.request(batch);
    const std::int64_t rows = std::int64_t{request.q_len} * problem.group_size();
    const std::int64_t tiles = ceil_div(rows, tile_rows);
    const std::int64_t end = first + (tiles * problem.kv_heads);
    for (; ticket < end; ticket = tickets++) {
      // Late causal tiles are the longest, so they go first.
      const std::int64_t first_row = (tiles - 1 - ((ticket - first) % tiles)) * tile_rows;
      const Tile tile{
          .batch = batch,
          .kv_head = static_cast<int>((ticket - first) / tiles),
          .request = request,
          .first_row = first_row,
          .rows = static_cast<int>(min(tile_rows, rows - first_row)),
      };
      attend(problem, kernels, tile, scratch);
    }
    first = end;
  }
}

void clear_rows(const AttentionProblem& problem, const AttentionKernels& kernels, Range rows) {
  static constexpr std::array<float, kMaxValueDim> kZeros{};
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int head = 0; head < problem.heads; ++head) {
      kernels.write(kZeros.data(),
                    row_of(problem.out, problem.out.offset(0, head, row), problem.value_dim));
      if (problem.lse.data != nullptr) {
        host::store(problem.lse, problem.lse.offset(0, head, row),
                    -std::numeric_limits<double>::infinity());
      }
    }
  }
}

class AttentionOperator final : public Operator<AttentionProblem> {
 public:
  explicit AttentionOperator(const InstructionSet& set)
      : Operator({.name = "cpu." + std::string(set.name),
                  .backend = Backend::kCpu,
                  .tile_rows = kMaxTileRows,
                  .tile_columns = kKvBlockKeys}),
        set_(set),
        kernels_(set.kernels_with<AttentionLoops>()) {}

  [[nodiscard]] std::string_view refusal(const AttentionProblem& /*problem*/,
                                         const Target& /*target*/) const override {
    return set_.refusal();
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    return microseconds_for(steps(problem), set_, target);
  }

  [[nodiscard]] std::size_t workspace_size(const AttentionProblem& problem,
                                           const Target& target) const override {
    return (threads_for(steps(problem), target) * scratch_floats(problem) * sizeof(float)) +
           kCacheLine;
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    if (problem.layout != KvLayout::kDense) {
      const Boundaries segments = problem.query_boundaries();
      clear_rows(problem, kernels_, segments.rows_of(0));
      clear_rows(problem, kernels_, segments.rows_of(problem.batch + 1));
    }

    const int threads = threads_for(steps(problem), launch.target);
    float* scratch = aligned_floats(launch.workspace, threads * scratch_floats(problem));
    std::atomic<std::int64_t> tickets = 0;
#pragma omp parallel num_threads(threads) default(none) shared(problem, threads, tickets, scratch)
    work(problem, kernels_, tile_rows_for(problem, threads), tickets,
         scratch + (omp_get_thread_num() * scratch_floats(problem)));
  }

 private:
  InstructionSet set_;
  AttentionKernels kernels_;
};

}  // namespace

void add_operators(OperatorList<AttentionProblem>& list) {
  for (const InstructionSet& set : instruction_sets()) {
    list.push_back(std::make_unique<AttentionOperator>(set));
  }
}

}  // namespace tilewright::cpu
