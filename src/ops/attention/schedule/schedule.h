// What the host decides about a launch of a persistent kernel, from sizes alone: its tiles, how
// workers find them, and the workspace for the plan and for split-KV.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "ops/attention/schedule/job.h"
#include "tilewright/error.h"

namespace tilewright::cuda::schedule {

/// Keeps the combine kernel's count of 32-column slices within an int.
inline constexpr int kMostPartialRows = 1 << 26;

/// Tiles of `rows` rows and KV blocks of `keys` keys. `pack` must divide the problem's group size.
inline Tiling make_tiling(const AttentionProblem& problem, int rows, int keys, int pack,
                          int key_alignment) {
  return {.rows = Divisor(rows),
          .keys = Divisor(keys),
          .pack = Divisor(pack),
          .groups = Divisor(problem.heads / pack),
          .groups_per_kv_head = Divisor(problem.group_size() / pack),
          .key_alignment = key_alignment,
          .band = problem.band,
          .has_trees = problem.tree_mask.data != nullptr,
          .starts_low = problem.band.right < Band::kOpen};
}

/// Whether every tile is over in about the time that the tile counter and the plan take to answer.
inline bool has_short_tiles(const AttentionProblem& problem) {
  constexpr double kMostValues = 80 * 1024;
  const double band = 1.0 + problem.band.left + min(problem.band.right, problem.tree_width);
  return std::min(band, 1.0 * problem.kv_rows) * (problem.dim + problem.value_dim) <= kMostValues;
}

/// The room for partial results. Under batch_invariant a request's split is fixed, so it is enough
/// for any lengths. Otherwise it is bounded, and the planner splits no more finely than it allows.
inline PartialRoom room_for_partials(const AttentionProblem& problem, const Tiling& tiling,
                                     int workers) {
  constexpr int kMostBytes = 56 << 20;
  const bool dense = problem.layout == KvLayout::kDense;
  const std::int64_t queries = std::int64_t{problem.q_rows} * (dense ? problem.batch : 1);
  const int kv_blocks =
      tiling.kv_blocks_over(tiling.most_keys({.q_len = problem.q_rows, .kv_len = problem.kv_rows}));
  const auto rows_for = [&](std::int64_t split_queries, int splits, std::int64_t most) {
    return splits < 2 ? 0 : std::min(std::min(split_queries * problem.heads, most) * splits, most);
  };

  if (problem.batch_invariant) {
    const int longest_decode = kWarpgroupTileRows / tiling.pack;
    if (dense && problem.q_rows > longest_decode) return {};
    const std::int64_t requests = problem.batch;
    const std::int64_t rows =
        rows_for(std::min(queries, requests * longest_decode),
                 SplitRule::invariant(tiling, workers).splits(kv_blocks, true, problem.heads),
                 requests * SplitRule::kInvariantRows);
    // Merely refusing would let another kernel run, whose bits would differ.
    if (rows > kMostPartialRows) {
      throw InvalidArgument("batch_invariant needs too large a workspace for " +
                            std::to_string(requests) + " requests; give at most " +
                            std::to_string(kMostPartialRows / SplitRule::kInvariantRows));
    }
    return {.rows = static_cast<int>(rows)};
  }
  const int row_bytes = (problem.value_dim + 2) * static_cast<int>(sizeof(float));
  const int round_bytes = SplitRule::most_partial_rows(workers, 1, 0) * row_bytes;
  const int fine_rounds = std::clamp(kMostBytes / round_bytes, 1, SplitRule::kFineRounds);
  const int most = SplitRule::most_partial_rows(workers, fine_rounds, tiling.rows.value());
  return {.rows = static_cast<int>(
              rows_for(queries, kv_blocks / SplitRule::kLeastDecodeKvBlocks, most)),
          .fine_rounds = fine_rounds};
}

/// How a launch finds its work.
struct Schedule {
  Tiling tiling;
  int workers = 0;
  bool planned = false;   ///< Tiles come from a plan made on the device, or else from `order`.
  bool dynamic = false;   ///< Workers take items from the tile counter, or else by order.dealt().
  bool is_short = false;  ///< Planned items are then dealt too, by dealt_in_rotation().
  TileOrder order;
  PartialRoom partials;
  PrefixRule prefix_rule;

  /// The GPU has room for `most_workers` at once. A kernel that `can_split` takes split-KV tiles.
  Schedule(const AttentionProblem& problem, const Tiling& kernel_tiling, int most_workers,
           bool can_split)
      : tiling(kernel_tiling),
        workers(most_workers),
        planned(problem.layout != KvLayout::kDense || can_split),
        dynamic(planned),
        is_short(has_short_tiles(problem)),
        partials(can_split ? room_for_partials(problem, tiling, workers) : PartialRoom{}),
        prefix_rule(partials.rows > 0 ? PrefixRule::of(problem, workers) : PrefixRule{}) {
    if (planned) return;
    order = {.tiles = tiling.tiles_of(problem.request(0)),
             .groups = problem.batch * tiling.groups.value()};
    const int tiles = order.tiles * order.groups;
    workers = std::min(workers, tiles);
    const bool is_level =
        order.tiles == 1 || (is_short && problem.band.left < problem.kv_rows / 4) ||
        (problem.band.right >= problem.q_rows && problem.band.left >= problem.kv_rows);
    if (is_level && (problem.mask.data == nullptr || problem.mask.row == 0)) {
      dynamic = problem.mask.data != nullptr;  // Under padding only the requests differ.
      return;
    }
    // A few rounds are balanced by sorting them all, which needs no counter.
    dynamic = tiles > 2 * kSortedRounds * workers;
    order.sorted_groups = dynamic ? ceil_div(kSortedRounds * workers, order.tiles) : order.groups;
  }

  /// In whole cache lines: the combine kernel reads the plan early, and must not cache stale
  /// partial results with it.
  [[nodiscard]] std::size_t plan_bytes(const AttentionProblem& problem) const {
    const int entries = planned ? prefix_rule.most_entries(problem.batch) : 0;
    return dynamic ? round_up<std::size_t>(Plan::bytes(entries), 128) : 0;
  }
  [[nodiscard]] std::size_t partial_bytes(int floats_in_a_row) const {
    return sizeof(float) * partials.rows * floats_in_a_row;
  }
  [[nodiscard]] std::size_t workspace_bytes(const AttentionProblem& problem) const {
    return plan_bytes(problem) + partial_bytes(problem.value_dim + 2);
  }

  /// Lays out the workspace: the plan, the partial outputs, and their denominators.
  [[nodiscard]] Job job(const AttentionProblem& problem, void* workspace) const {
    std::byte* values = static_cast<std::byte*>(workspace) + plan_bytes(problem);
    std::byte* denominators = values + partial_bytes(problem.value_dim);
    return {.problem = problem,
            .tiling = tiling,
            .workers = workers,
            .plan = static_cast<Plan*>(workspace),
            .partials = {partials, reinterpret_cast<float*>(values),
                         reinterpret_cast<Denominator*>(denominators)},
            .prefix_rule = prefix_rule};
  }
};

}  // namespace tilewright::cuda::schedule
