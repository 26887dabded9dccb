// What the host decides about a launch, from sizes alone: its tiles, how workers find them, and its
// workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>

#include "core/operator.h"
#include "ops/attention/hopper/config.h"
#include "ops/attention/problem.h"
#include "ops/attention/schedule/split_kv.h"
#include "tilewright/error.h"

namespace tilewright::cuda::hopper {

/// Keeps the merge's count of 32-column pieces within an int.
inline constexpr int kMostPartialRows = 1 << 26;

/// How many query heads share the rows of a tile.
inline int pack_of(const Config& config, const AttentionProblem& problem) {
  const int group = problem.group_size();
  // A box must hold whole queries, and the smallest is a warp's 16 rows.
  return config.transport == Transport::kBoxes ? std::min(group & -group, 16) : group;
}

/// The most keys of a block that are sure to lie in one page, if blocks start at multiples of it.
inline int run_of_keys(const Config& config, const AttentionProblem& problem) {
  return std::gcd(problem.page_size, config.keys);
}

/// The keys in one TMA box, or 0 if that would be under the eight rows that the swizzle spans.
inline int box_keys_of(const Config& config, const AttentionProblem& problem) {
  const bool crosses_pages =
      problem.layout == KvLayout::kPaged && problem.kv_rows > problem.page_size;
  const int keys = crosses_pages ? run_of_keys(config, problem) : config.keys;
  // A box past a request's end costs no read, so a long page is taken in pieces.
  return keys < 8 ? 0 : crosses_pages && keys > 64 ? 32 : keys;
}

inline Tiling tiling_of(const Config& config, const AttentionProblem& problem) {
  const int pack = pack_of(config, problem);
  const bool paged = problem.layout == KvLayout::kPaged;
  return {.rows = Divisor(config.rows()),
          .keys = Divisor(config.keys),
          .pack = Divisor(pack),
          .groups = Divisor(problem.heads / pack),
          .groups_per_kv_head = Divisor(problem.group_size() / pack),
          .key_alignment = paged ? run_of_keys(config, problem) : 1,
          .band = problem.band};
}

/// The room for partial results. Under batch_invariant a request's split is fixed, so it is enough
/// for any lengths. Otherwise it is bounded, and the planner splits no more finely than it allows.
inline PartialRoom room_for_partials(const Config& config, const AttentionProblem& problem,
                                     const Tiling& tiling, int workers) {
  constexpr int kMostBytes = 56 << 20;
  if (config.transport == Transport::kBoxes) return {};
  const bool dense = problem.layout == KvLayout::kDense;
  const std::int64_t queries = std::int64_t{problem.q_rows} * (dense ? problem.batch : 1);
  const int blocks =
      tiling.blocks_over(tiling.most_keys({.q_len = problem.q_rows, .kv_len = problem.kv_rows}));
  const auto rows_for = [&](std::int64_t split_queries, int shares, std::int64_t most) {
    return shares < 2 ? 0 : std::min(std::min(split_queries * problem.heads, most) * shares, most);
  };

  if (problem.batch_invariant) {
    const int longest_decode = kStripRows / tiling.pack;
    if (dense && problem.q_rows > longest_decode) return {};
    const std::int64_t requests = problem.batch;
    const std::int64_t rows =
        rows_for(std::min(queries, requests * longest_decode),
                 Splitting::invariant(tiling, workers).shares(blocks, true, problem.heads),
                 requests * Splitting::kInvariantRows);
    if (rows > kMostPartialRows) {  // Another kernel would run, but its bits would differ.
      throw InvalidArgument("batch_invariant needs too large a workspace for " +
                            std::to_string(requests) + " requests; give at most " +
                            std::to_string(kMostPartialRows / Splitting::kInvariantRows));
    }
    return {.rows = static_cast<int>(rows)};
  }
  const int row_bytes = (problem.value_dim + 2) * static_cast<int>(sizeof(float));
  const int round_bytes = Splitting::most_partial_rows(workers, 1, 0) * row_bytes;
  const int fine_rounds = std::clamp(kMostBytes / round_bytes, 1, Splitting::kFineRounds);
  const int most = Splitting::most_partial_rows(workers, fine_rounds, config.rows());
  return {.rows = static_cast<int>(rows_for(queries, blocks / Splitting::kLeastDecodeBlocks, most)),
          .fine_rounds = fine_rounds};
}

/// How a launch finds its work.
struct Schedule {
  Tiling tiling;
  int workers = 0;
  bool planned = false;
  bool claims = false;  ///< Workers take items from a counter.
  TileOrder order;
  PartialRoom partials;

  Schedule(const Config& config, const AttentionProblem& problem, const Target& target)
      : tiling(tiling_of(config, problem)),
        workers(target.processors * config.residents / config.cluster),
        planned(problem.layout != KvLayout::kDense || config.transport != Transport::kBoxes),
        claims(planned),
        partials(room_for_partials(config, problem, tiling, workers)) {
    if (planned) return;
    order = {.tiles = tiling.tiles_of(problem.request(0)),
             .groups = problem.batch * tiling.groups.value()};
    const int tiles = order.tiles * order.groups;
    workers = std::min(workers, tiles);
    const bool all_alike = order.tiles == 1 || (problem.band.right >= problem.q_rows &&
                                                problem.band.left >= problem.kv_rows);
    if (all_alike) return;
    // A few rounds are balanced by sorting them all, which needs no counter.
    claims = tiles > 2 * kSortedRounds * workers;
    order.sorted_groups = claims ? ceil_div(kSortedRounds * workers, order.tiles) : order.groups;
  }

  /// Whole cache lines: the merge reads the plan early, and must not keep stale partials with it.
  [[nodiscard]] std::size_t plan_bytes(const AttentionProblem& problem) const {
    return claims ? round_up<std::size_t>(Plan::bytes(planned ? problem.batch : 0), 128) : 0;
  }
  [[nodiscard]] std::size_t partial_bytes(int floats_in_a_row) const {
    return sizeof(float) * partials.rows * floats_in_a_row;
  }
};

}  // namespace tilewright::cuda::hopper
