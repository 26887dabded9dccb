// Which CTA computes which rows, and where those rows lie. No length is read on the host, so the
// grid is an upper bound and every CTA finds its own work. All of this also runs on the host.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "core/host_device.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::portable {

/// One CTA's work. Its rows run through the query heads of one KV head, and then on to the next
/// query (PackGQA), so that a decode step reads each key once for all of those heads.
struct Tile {
  int request = 0;  ///< -1 for rows that pad a packed batch, or whose lengths are wrong.
  Request span;
  int kv_head = 0;
  int first_query = 0;
  int first_member = 0;   ///< The first row's head, counted within its group.
  int rows = 0;           ///< Rows that exist. A CTA with none has nothing to do.
  int first_column = 0;   ///< Of V and the output.
  bool poisoned = false;  ///< An index is wrong, so the results are NaN.

  [[nodiscard]] TW_HOST_DEVICE bool is_padding() const { return request < 0; }
};

struct Row {
  int head = 0, query = 0;
};

/// The start of a row in its tensor, in elements. A row that does not exist reads as zeros.
struct RowStart {
  std::int64_t offset = 0;
  bool exists = false;
};

/// Where a key lies in both K and V.
struct alignas(8) KeyPlace {
  int batch = 0, row = 0;  ///< `batch` is a page in a paged cache.

  /// `batch` is negative for a key that must not be read.
  [[nodiscard]] TW_HOST_DEVICE RowStart start(const Strided& tensor, int kv_head,
                                              int column = 0) const {
    return {.offset = tensor.offset(batch, kv_head, row, column), .exists = batch >= 0};
  }
};

/// Split-KV, for a problem of too few tiles to fill the GPU. Each of a tile's CTAs takes a share
/// of its keys, and leaves its rows' results and denominators in the workspace.
struct Splits {
  static constexpr int kMost = 64;
  static constexpr int kLeastKeys = 256;
  static constexpr float kSumOfPadding = -1.0F;  ///< Tells the combine kernel to add no sink.

  int count = 1;
  int rows = 0;   ///< Of the whole output, by (request, head, query).
  int pitch = 0;  ///< Floats in a row of results.
  float* values = nullptr;
  float* denominators = nullptr;  ///< Two floats for each row of each split.

  [[nodiscard]] TW_HOST_DEVICE float* values_of(int split, int row, int column) const {
    return values + (((std::int64_t{split} * rows) + row) * pitch) + column;
  }
  [[nodiscard]] std::size_t bytes() const {
    return count > 1 ? sizeof(float) * count * rows * (pitch + 2) : 0;
  }

  /// One split's share of a tile's keys, in whole steps. Lengths are known only on the device, so
  /// later splits may get none.
  [[nodiscard]] TW_HOST_DEVICE Range keys_of(int split, Range needed, int step) const {
    const int first = needed.begin / step * step;
    const std::int64_t each = round_up(max(ceil_div(needed.end - first, count), kLeastKeys), step);
    const auto edge = [&](int n) {
      return static_cast<int>(clamp<std::int64_t>(first + (n * each), needed.begin, needed.end));
    };
    return {.begin = edge(split), .end = edge(split + 1)};
  }
};

/// A kernel's only argument.
struct Plan {
  AttentionProblem problem;
  float scale = 1.0F;
  /// Whether all of a tensor's chunks are whole and aligned, as cp.async needs.
  bool q_is_chunked = false, k_is_chunked = false, v_is_chunked = false;

  int tile_rows = 0, slice_columns = 0, slices = 0;
  Divisor group_size, page_size;

  /// A strand is the tiles that read the same K and V: one slice of one KV head, in one dense
  /// request or in a whole packed batch. A section is the strands that run together.
  std::int64_t strands = 0, strand_tiles = 0, section_strands = 0;
  std::int64_t first_cta = 0;  ///< Of this launch, should one grid not hold them all.
  Splits splits;               ///< They are the grid's second axis.

  [[nodiscard]] std::int64_t ctas() const { return strands * strand_tiles; }

  /// Within a section the last tiles go first, as they are the longest under a causal mask.
  [[nodiscard]] TW_HOST_DEVICE Tile tile(std::int64_t cta, Damage damage) const {
    const std::int64_t first_strand = cta / (section_strands * strand_tiles) * section_strands;
    const std::int64_t within = cta - (first_strand * strand_tiles);
    const std::int64_t width = min(section_strands, strands - first_strand);
    const std::int64_t strand = first_strand + (within % width);
    std::int64_t index = strand_tiles - 1 - (within / width);

    Tile result;
    result.first_column = static_cast<int>(strand % slices) * slice_columns;
    result.kv_head = static_cast<int>(strand / slices % problem.kv_heads);
    if (problem.layout == KvLayout::kDense) {
      result.request = static_cast<int>(strand / slices / problem.kv_heads);
      result.span = problem.request(result.request);
    } else {
      const int segment = segment_of(index, damage);
      result.poisoned = problem.is_poisoned(segment, damage);
      if (result.poisoned || problem.is_padding(segment)) {
        const Range rows = problem.query_boundaries().rows_of(segment, damage);
        result.request = -1;
        result.span = {.q_start = rows.begin, .q_len = rows.size()};
      } else {
        result.request = segment - 1;
        result.span = problem.request(result.request);
      }
      index -= first_tile_of(segment, damage);
    }

    const int group = group_size.value();
    const std::int64_t first_row = index * tile_rows;
    const std::int64_t rows_left = (std::int64_t{result.span.q_len} * group) - first_row;
    result.rows = static_cast<int>(clamp<std::int64_t>(rows_left, 0, tile_rows));
    result.first_query = static_cast<int>(first_row / group);
    result.first_member = static_cast<int>(first_row % group);
    return result;
  }

  /// A row past the tile's last stands for that last one.
  [[nodiscard]] TW_HOST_DEVICE Row row(const Tile& tile, int index) const {
    const int member = tile.first_member + min(index, tile.rows - 1);
    const int queries = member / group_size;
    return {.head = ((tile.kv_head - queries) * group_size.value()) + member,
            .query = tile.first_query + queries};
  }

  [[nodiscard]] TW_HOST_DEVICE Range visible_keys(const Tile& tile, int index) const {
    return problem.band.keys(tile.span.position(row(tile, index).query), tile.span.kv_len);
  }

  /// The keys that any row of the tile sees. No other is read, as it might hold NaN.
  [[nodiscard]] TW_HOST_DEVICE Range needed_keys(const Tile& tile) const {
    return {.begin = visible_keys(tile, 0).begin, .end = visible_keys(tile, tile.rows - 1).end};
  }

  /// For Q, the output and the LSE.
  [[nodiscard]] TW_HOST_DEVICE RowStart query_start(const Strided& tensor, const Tile& tile,
                                                    int index) const {
    const auto [head, query] = row(tile, index);
    return {.offset = tensor.offset(tile.request, head, tile.span.q_start + query),
            .exists = index < tile.rows};
  }

  /// A row's number in Splits.
  [[nodiscard]] TW_HOST_DEVICE int split_row(const Tile& tile, int index) const {
    const auto [head, query] = row(tile, index);
    const int request = problem.layout == KvLayout::kDense ? tile.request : 0;
    return (((request * problem.heads) + head) * problem.q_rows) + tile.span.q_start + query;
  }

  /// A key outside `needed` is not even looked up, as its column may lie outside the table. A
  /// needed one that has no page poisons the tile.
  [[nodiscard]] TW_HOST_DEVICE KeyPlace key_place(Tile& tile, Range needed, int key) const {
    if (key < needed.begin || key >= needed.end) return {.batch = -1};
    if (problem.layout != KvLayout::kPaged) {
      return {.batch = tile.request, .row = tile.span.kv_start + key};
    }
    const int page = problem.page(tile.request, key / page_size);
    if (page < 0) tile.poisoned = true;
    return {.batch = page, .row = key % page_size};
  }

  /// What turns a score of stored Q and K into a logit.
  [[nodiscard]] TW_HOST_DEVICE float logit_scale(const Tile& tile) const {
    if (tile.is_padding()) return scale;
    return scale * problem.q_scale.at(tile.request, tile.kv_head) *
           problem.k_scale.at(tile.request, tile.kv_head);
  }

  /// What turns a mean of stored V into a stored output.
  [[nodiscard]] TW_HOST_DEVICE float output_scale(const Tile& tile) const {
    if (tile.poisoned) return NAN;
    if (tile.is_padding()) return 1.0F;
    return problem.v_scale.at(tile.request, tile.kv_head) /
           problem.out_scale.at(tile.request, tile.kv_head);
  }

  /// Every slice finds the same LSE, and the first writes it.
  TW_HOST_DEVICE void store_lse(const Tile& tile, int index, float lse) const {
    if (problem.lse.data == nullptr || tile.first_column != 0 || index >= tile.rows) return;
    static_cast<float*>(problem.lse.data)[query_start(problem.lse, tile, index).offset] =
        tile.poisoned ? NAN : lse;
  }

 private:
  /// One spare tile for each earlier segment leaves room for all, with no prefix sum.
  [[nodiscard]] TW_HOST_DEVICE std::int64_t first_tile_of(int segment, Damage damage) const {
    const std::int64_t start = problem.query_boundaries().end_of(segment - 1, damage);
    return (start * group_size.value() / tile_rows) + segment;
  }

  [[nodiscard]] TW_HOST_DEVICE int segment_of(std::int64_t index, Damage damage) const {
    int low = 0;
    int high = problem.batch + 1;
    while (low < high) {
      const int middle = high - ((high - low) / 2);
      if (first_tile_of(middle, damage) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

/// Whether rows of this width consist of whole chunks of eight elements, each aligned to its size.
inline bool is_chunked(const Strided& tensor, int width) {
  const auto chunk_bytes = static_cast<std::uintptr_t>(size_of(tensor.dtype)) * 8;
  return tensor.column == 1 && (width | tensor.batch | tensor.head | tensor.row) % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % chunk_bytes == 0;
}

inline Plan make_plan(const AttentionProblem& problem, int tile_rows, int slice_columns) {
  Plan plan;
  plan.problem = problem;
  plan.scale = static_cast<float>(problem.scale);
  plan.q_is_chunked = is_chunked(problem.q, problem.dim);
  plan.k_is_chunked = is_chunked(problem.k, problem.dim);
  plan.v_is_chunked = is_chunked(problem.v, problem.value_dim);
  plan.tile_rows = tile_rows;
  plan.slice_columns = slice_columns;
  plan.slices = ceil_div(problem.value_dim, slice_columns);
  plan.group_size = Divisor(problem.group_size());
  plan.page_size = Divisor(max(problem.page_size, 1));

  const std::int64_t rows = std::int64_t{problem.q_rows} * problem.group_size();
  plan.strands = std::int64_t{problem.kv_heads} * plan.slices;
  if (problem.layout != KvLayout::kDense) {
    plan.strand_tiles = (rows / tile_rows) + problem.batch + 2;
    plan.section_strands = plan.strands;
    return plan;
  }

  // A section's K and V should stay in L2 until its last tile has read them.
  constexpr std::int64_t kSectionBytes = 8 << 20;
  const std::int64_t head_bytes = std::int64_t{max(problem.kv_rows, 1)} *
                                  (problem.dim + problem.value_dim) * size_of(problem.k.dtype);
  plan.strands *= problem.batch;
  plan.strand_tiles = ceil_div<std::int64_t>(rows, tile_rows);
  plan.section_strands = max<std::int64_t>(kSectionBytes / head_bytes, 1) * plan.slices;
  return plan;
}

/// As many splits as still let all the CTAs run at once, if the requests are alike.
inline Splits plan_splits(const Plan& plan, int resident_ctas) {
  const AttentionProblem& problem = plan.problem;
  const bool dense = problem.layout == KvLayout::kDense;
  const std::int64_t rows = std::int64_t{problem.q_rows} * problem.group_size();
  const std::int64_t tiles =
      plan.strands *
      max<std::int64_t>(ceil_div<std::int64_t>(rows, plan.tile_rows), dense ? 1 : problem.batch);
  const std::int64_t keys = min<std::int64_t>(
      problem.kv_rows, std::int64_t{problem.band.left} + problem.band.right + plan.tile_rows);
  const std::int64_t count =
      min(resident_ctas / max<std::int64_t>(tiles, 1), keys / Splits::kLeastKeys);
  if (count < 2 || problem.batch_invariant) return {};
  return {.count = static_cast<int>(min<std::int64_t>(count, Splits::kMost)),
          .rows = (dense ? problem.batch : 1) * problem.heads * problem.q_rows,
          .pitch = round_up(problem.value_dim, 8)};
}

}  // namespace tilewright::cuda::portable
