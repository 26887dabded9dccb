// How a problem is cut into tiles, KV blocks and KV splits. Pure arithmetic, tested on the host.
//
// PackGQA: `pack` query heads that share a KV head form a group, and are interleaved into one list
// of rows: row r is head r % pack of query r / pack. A tile is a run of these rows with the keys
// that they can see. Packing shortens the diagonal that a tile straddles, and fills tiles during
// decode. A KV block is the keys and values that one step of the main loop takes.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/host_device.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::schedule {

inline constexpr int kWarpgroupTileRows = 64;

/// What turns a tile's scores into logits.
enum class Shaping : std::uint8_t {
  kNone,    ///< A positive scale, which folds into the softmax.
  kCapped,  ///< A tanh. The cap folds into the softmax.
  kLogits,  ///< All of shape_logits().
};

/// What a tile needs of a mask tensor.
enum class Masking : std::uint8_t {
  kNone,
  kRows,  ///< Only each row's own run of keys: see mask_rows.h.
  kValues,
};

/// A work item, as the tile scheduler hands it to producers and consumers.
struct alignas(16) Tile {
  Request request;
  int request_index = 0;
  int first_head = 0;
  int kv_head = 0;
  int first_row = 0;
  Range keys;         ///< The keys that this tile attends to.
  int first_key = 0;  ///< Of KV block 0: keys.begin, rounded down to key_alignment.
  int kv_blocks = 0;  ///< At least 1, even with no keys. 0 means that no work is left.
  /// In a KV split: the row of the partial results that takes row 0 of the group. Otherwise -1.
  int partial_row = -1;
  float scale = 1.0F;         ///< Turns a score into a logit, or the argument of its tanh.
  float output_scale = 1.0F;  ///< v_scale / out_scale. The K loader makes it NaN at a bad page.
  Shaping shaping = Shaping::kNone;
  Masking masking = Masking::kNone;
  std::int16_t height = 0;  ///< In rows. The last of them may lie past the request's.
};

/// One consumer's rows of a tile. It walks KV blocks [0, kv_blocks) from the top down, so that
/// the diagonal comes first, and skips the tile's higher ones.
struct WarpgroupTile {
  int first_row = 0;
  int kv_blocks = 0;    ///< 0 if it has no rows.
  bool narrow = false;  ///< Its rows see at most half of its top KV block.
  Range unmasked;       ///< Keys that all of its rows see, and that need no mask.
};

/// Which warpgroup tile falls to a consumer of the CTA with this rank in its cluster. Two CTAs take
/// {0, 3} and {1, 2}, which under a causal mask is equal work.
TW_HOST_DEVICE constexpr int warpgroup_tile_index(int consumer, int rank, int cluster) {
  return (consumer * cluster) + (consumer % 2 == 0 ? rank : cluster - 1 - rank);
}

struct Tiling {
  Divisor rows;  ///< In a tile.
  Divisor keys;  ///< In a KV block.
  Divisor pack;
  Divisor groups;  ///< In a request: heads / pack.
  Divisor groups_per_kv_head;
  int key_alignment = 1;  ///< A power of two. A tile's first KV block starts at a multiple of it.
  Band band;
  bool has_trees = false;  ///< A mask covers the last q_len keys of each request.
  /// Under a causal mask the first tile has the fewest keys. So it, and not the last, is the one
  /// that lacks warpgroup tiles if the rows do not fill them all.
  bool starts_low = false;

  [[nodiscard]] TW_HOST_DEVICE int rows_of(const Request& request) const {
    return request.q_len * pack.value();
  }

  /// The tiles in each of a request's groups.
  [[nodiscard]] TW_HOST_DEVICE int tiles_of(const Request& request) const {
    return (rows_of(request) + rows.value() - 1) / rows;
  }

  [[nodiscard]] TW_HOST_DEVICE int kv_blocks_over(int key_count) const {
    return max(key_count - 1, 0) / keys + 1;
  }

  /// A row past the end counts as the last one.
  [[nodiscard]] TW_HOST_DEVICE int query_of(const Request& request, int row) const {
    return min(row / pack, request.q_len - 1);
  }

  [[nodiscard]] TW_HOST_DEVICE Range keys_of(const Request& request, int row) const {
    return band.keys(request.position(query_of(request, row)), request.kv_len);
  }

  /// The most keys that one tile sees.
  [[nodiscard]] TW_HOST_DEVICE int most_keys(const Request& request) const {
    return min(request.kv_len, band.left + min(band.right + rows.value(), request.q_len));
  }

  /// The keys that a row sees within this tile.
  [[nodiscard]] TW_HOST_DEVICE Range keys_of(const Tile& tile, int row) const {
    const Range seen = keys_of(tile.request, row);
    return {.begin = max(seen.begin, tile.keys.begin), .end = min(seen.end, tile.keys.end)};
  }

  [[nodiscard]] TW_HOST_DEVICE Tile tile(const Request& request, int request_index, int group,
                                         int index) const {
    const int spare = (tiles_of(request) * rows.value()) - rows_of(request);
    const int end_row =
        ((index + 1) * rows.value()) - (starts_low ? spare & -kWarpgroupTileRows : 0);
    Tile tile{.request = request,
              .request_index = request_index,
              .first_head = group * pack.value(),
              .kv_head = group / groups_per_kv_head,
              .first_row = max(end_row - rows.value(), 0),
              .height = static_cast<std::int16_t>(min(end_row, rows.value()))};
    set_keys(tile, {.begin = keys_of(request, tile.first_row).begin,
                    .end = keys_of(request, end_row - 1).end});
    return tile;
  }

  TW_HOST_DEVICE void set_keys(Tile& tile, Range seen) const {
    tile.keys = seen;
    tile.first_key = seen.begin & -key_alignment;
    tile.kv_blocks = kv_blocks_over(seen.end - tile.first_key);
  }

  /// Narrows a tile to one of `splits` equal runs of its KV blocks. A split may be empty.
  TW_HOST_DEVICE void restrict_to_split(Tile& tile, int split, int splits) const {
    const float each =
        quick_quotient(static_cast<float>(tile.kv_blocks), static_cast<float>(splits));
    const auto start_of = [&](int index) {
      return index == splits ? tile.kv_blocks
                             : static_cast<int>((each * static_cast<float>(index)) + 0.25F);
    };
    const int kv_blocks = start_of(split + 1) - start_of(split);
    tile.first_key += start_of(split) * keys.value();
    tile.keys = {.begin = max(tile.keys.begin, tile.first_key),
                 .end = min(tile.keys.end, tile.first_key + (kv_blocks * keys.value()))};
    tile.kv_blocks = max(kv_blocks, 1);
  }

  [[nodiscard]] TW_HOST_DEVICE WarpgroupTile warpgroup_tile(const Tile& tile, int index,
                                                            int height = kWarpgroupTileRows) const {
    const int first_row = tile.first_row + (index * height);
    const Range first = keys_of(tile, first_row);
    const Range last = keys_of(tile, first_row + height - 1);
    const int used = last.end - tile.first_key;
    const int kv_blocks = kv_blocks_over(used);
    return {.first_row = first_row,
            .kv_blocks =
                index * height < tile.height && first_row < rows_of(tile.request) ? kv_blocks : 0,
            .narrow = used + (keys.value() / 2) <= kv_blocks * keys.value(),
            .unmasked = {.begin = last.begin,
                         .end = has_trees ? min(first.end, tile.request.position(0)) : first.end}};
  }
};

/// The order in which tiles are handed out. One group follows another, so that the tiles running at
/// any time share few heads' keys in L2. But the last `sorted_groups` go together, longest tiles
/// first (LPT), so that the launch ends on short ones.
struct TileOrder {
  int tiles = 0;  ///< In each group.
  int groups = 0;
  int sorted_groups = 0;

  struct Place {
    int group, tile;
  };

  [[nodiscard]] TW_HOST_DEVICE Place at(int index) const {
    const int late = index - ((groups - sorted_groups) * tiles);
    if (late < 0) return {.group = index / tiles, .tile = tiles - 1 - (index % tiles)};
    return {.group = groups - sorted_groups + (late % sorted_groups),
            .tile = tiles - 1 - (late / sorted_groups)};
  }

  /// The static schedule: a worker's index for a round. Sorted tiles are dealt back and forth,
  /// which balances them. Others go round-robin, so that a partly filled last round falls to the
  /// first workers, which also start first.
  [[nodiscard]] TW_HOST_DEVICE int dealt(int round, int worker, int workers) const {
    const bool backwards = sorted_groups > 0 && round % 2 == 1;
    return (round * workers) + (backwards ? workers - 1 - worker : worker);
  }
};

/// This many rounds of sorted tiles even out the workers to within a tenth of a long tile.
inline constexpr int kSortedRounds = 4;

}  // namespace tilewright::cuda::schedule
