// Which tile a CTA computes: one each, as this kernel is not persistent. The host reads no offset.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "ops/gemm/portable/config.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::portable_gemm {

struct Tile {
  int batch = 0;  ///< Or the group. The rows past the last offset are one more group.
  int row = 0, rows = 0;
  int column = 0;  ///< Of the output.
};

/// Several CTAs share each tile, and each takes a run of its k-blocks. All but the last leave their
/// sums in the workspace.
struct SplitK {
  static constexpr int kMostSplits = 16;

  int splits = 1;
  std::uint64_t token = 0;  ///< What a raised flag holds.
  std::uint64_t* flags = nullptr;
  void* partials = nullptr;

  [[nodiscard]] TW_HOST_DEVICE Range share(int k_blocks, int split) const {
    const auto start = [&](int of) {
      return (of * (k_blocks / splits)) + min(of, k_blocks % splits);
    };
    return {.begin = start(split), .end = start(split + 1)};
  }
};

/// A `slot` is a row of tiles. A `tile_column` counts the columns of b that a tile reads.
struct Plan {
  /// Slots in a raster group. They run side by side, and so find each other's columns of b in L2.
  static constexpr int kRasterHeight = 8;

  GemmProblem problem;
  int tile_rows = 0, tile_columns = kTileColumns;
  bool b_k_major = true;  ///< Otherwise b is MN-major.
  std::int64_t first_cta = 0;
  SplitK split_k;

  [[nodiscard]] TW_HOST_DEVICE int half() const { return tile_columns / 2; }
  [[nodiscard]] TW_HOST_DEVICE int out_tile_columns() const {
    return problem.gated() ? half() : tile_columns;
  }
  [[nodiscard]] TW_HOST_DEVICE int tiles_across() const {
    return ceil_div(problem.columns, tile_columns);
  }
  [[nodiscard]] TW_HOST_DEVICE std::int64_t slots() const {
    return problem.grouped ? std::int64_t{problem.rows / tile_rows} + problem.batch + 1
                           : std::int64_t{problem.batch} * ceil_div(problem.rows, tile_rows);
  }
  [[nodiscard]] TW_HOST_DEVICE std::int64_t ctas() const { return slots() * tiles_across(); }

  /// A spare CTA gets no rows.
  [[nodiscard]] TW_HOST_DEVICE Tile tile(std::int64_t cta, Damage damage = {}) const {
    const int raster_ctas = kRasterHeight * tiles_across();
    const std::int64_t first_slot = cta / raster_ctas * kRasterHeight;
    const auto index = static_cast<int>(cta % raster_ctas);
    const auto height = static_cast<int>(min<std::int64_t>(slots() - first_slot, kRasterHeight));
    const std::int64_t slot = first_slot + (index % height);
    Tile tile = problem.grouped ? in_groups(slot, damage) : in_batch(slot);
    tile.column = index / height * out_tile_columns();
    return tile;
  }

  /// From a tile column's place in b, up to the end of the columns that may follow it. With a gate
  /// in halves, the tile's first half holds gates and its second their ups.
  [[nodiscard]] TW_HOST_DEVICE Range columns_from(const Tile& tile, int tile_column) const {
    const int first = problem.gated() ? problem.gate_column(tile.column) : tile.column;
    if (problem.gate.layout != Gate::Layout::kHalves) {
      return {.begin = first + tile_column, .end = problem.columns};
    }
    if (tile_column < half()) return {.begin = first + tile_column, .end = problem.out_columns()};
    return {.begin = problem.up_column(tile.column + tile_column - half()), .end = problem.columns};
  }

  /// Past b's edge, it repeats the last.
  [[nodiscard]] TW_HOST_DEVICE int column_of_b(const Tile& tile, int tile_column) const {
    return min(columns_from(tile, tile_column).begin, problem.columns - 1);
  }

  /// Where a tile column's accumulators wait for the epilogue, which wants gates before ups.
  [[nodiscard]] TW_HOST_DEVICE int place_of(int tile_column) const {
    return problem.gate.layout == Gate::Layout::kInterleaved
               ? (tile_column % 2 * half()) + (tile_column / 2)
               : tile_column;
  }

 private:
  [[nodiscard]] TW_HOST_DEVICE Tile in_batch(std::int64_t slot) const {
    const int down = ceil_div(problem.rows, tile_rows);
    const int row = static_cast<int>(slot % down) * tile_rows;
    return {.batch = static_cast<int>(slot / down),
            .row = row,
            .rows = min(problem.rows - row, tile_rows)};
  }

  /// Each group has one spare slot. Its first slot then depends on its own start alone, and a
  /// binary search finds it.
  [[nodiscard]] TW_HOST_DEVICE Tile in_groups(std::int64_t slot, Damage damage) const {
    int group = 0;
    Range rows{.begin = 0, .end = problem.rows};
    for (int last = problem.batch; group < last;) {
      const int middle = last - ((last - group) / 2);
      const int start = problem.groups().end_of(middle - 1, damage);
      if ((start / tile_rows) + middle <= slot) {
        group = middle;
        rows.begin = start;
      } else {
        last = middle - 1;
        rows.end = start;
      }
    }
    const std::int64_t row = rows.begin + ((slot - (rows.begin / tile_rows) - group) * tile_rows);
    if (row >= rows.end) return {};
    return {.batch = group,
            .row = static_cast<int>(row),
            .rows = min(static_cast<int>(rows.end - row), tile_rows)};
  }
};

}  // namespace tilewright::cuda::portable_gemm
