// How a problem is cut into tiles, and a tile into strips. Pure arithmetic, tested on the host.
//
// `pack` query heads that share a KV head form a group, and are interleaved into one list of rows:
// row r is head r % pack of query r / pack. A tile is a run of these rows with the keys that they
// can see. Packing shortens the diagonal that a tile straddles, and fills tiles during decode.
#pragma once

#include "core/divisor.h"
#include "core/host_device.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::hopper {

inline constexpr int kStripRows = 64;

/// What the scheduler hands to every other warp.
struct alignas(16) Tile {
  Request request;
  int request_index = 0;
  int first_head = 0;
  int kv_head = 0;
  int first_row = 0;
  Range keys;         ///< That this tile is to attend to.
  int first_key = 0;  ///< Of block 0: keys.begin, rounded down for the loader's sake.
  int blocks = 0;     ///< At least 1, even with no keys. 0 ends the work.
  /// If other tiles share these rows' keys: where row 0 of the group goes in the partial results.
  int partial_row = -1;
  float scale = 1.0F;         ///< PingPong a score into a logit.
  float output_scale = 1.0F;  ///< v_scale / out_scale. The K loader makes it NaN at a bad page.
  int shaped = 0;             ///< Logits are more than a positive multiple of scores.
};

/// One consumer's 64 rows of a tile. It walks blocks [0, blocks) downwards, so that the diagonal
/// comes first, and passes over the tile's higher ones.
struct Strip {
  int first_row = 0;
  int blocks = 0;       ///< 0 if the strip has no rows.
  bool narrow = false;  ///< Its top block is at most half used.
  Range unmasked;       ///< Keys that all of its rows see, and that need no mask.
};

/// Which strip of a tile falls to a consumer. Two blocks take {0, 3} and {1, 2}, which under a
/// causal mask is equal work.
TW_HOST_DEVICE constexpr int strip_index(int consumer, int rank, int cluster) {
  return (consumer * cluster) + (consumer % 2 == 0 ? rank : cluster - 1 - rank);
}

struct Tiling {
  Divisor rows;  ///< In a tile.
  Divisor keys;  ///< In a block.
  Divisor pack;
  Divisor groups;  ///< In a request: heads / pack.
  Divisor groups_per_kv_head;
  int key_alignment = 1;  ///< A power of two.
  Band band;

  [[nodiscard]] TW_HOST_DEVICE int rows_of(const Request& request) const {
    return request.q_len * pack.value();
  }

  /// In each group.
  [[nodiscard]] TW_HOST_DEVICE int tiles_of(const Request& request) const {
    return (rows_of(request) + rows.value() - 1) / rows;
  }

  [[nodiscard]] TW_HOST_DEVICE int blocks_over(int key_count) const {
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
    return min(request.kv_len, band.left + band.right + min(request.q_len, rows.value()));
  }

  /// Those of a row's keys that are the tile's.
  [[nodiscard]] TW_HOST_DEVICE Range keys_of(const Tile& tile, int row) const {
    const Range seen = keys_of(tile.request, row);
    return {.begin = max(seen.begin, tile.keys.begin), .end = min(seen.end, tile.keys.end)};
  }

  [[nodiscard]] TW_HOST_DEVICE Tile tile(const Request& request, int request_index, int group,
                                         int index) const {
    Tile tile{.request = request,
              .request_index = request_index,
              .first_head = group * pack.value(),
              .kv_head = group / groups_per_kv_head,
              .first_row = index * rows.value()};
    tile.keys = {.begin = keys_of(request, tile.first_row).begin,
                 .end = keys_of(request, tile.first_row + rows.value() - 1).end};
    tile.first_key = tile.keys.begin & -key_alignment;
    tile.blocks = blocks_over(tile.keys.end - tile.first_key);
    return tile;
  }

  /// Narrows a tile to one of several equal shares of its blocks. A share may be empty.
  TW_HOST_DEVICE void split(Tile& tile, int share, int shares) const {
    const float each = quick_quotient(static_cast<float>(tile.blocks), static_cast<float>(shares));
    const auto start_of = [&](int index) {
      return index == shares ? tile.blocks
                             : static_cast<int>((each * static_cast<float>(index)) + 0.25F);
    };
    const int blocks = start_of(share + 1) - start_of(share);
    tile.first_key += start_of(share) * keys.value();
    tile.keys = {.begin = max(tile.keys.begin, tile.first_key),
                 .end = min(tile.keys.end, tile.first_key + (blocks * keys.value()))};
    tile.blocks = max(blocks, 1);
  }

  [[nodiscard]] TW_HOST_DEVICE Strip strip(const Tile& tile, int index) const {
    const int first_row = tile.first_row + (index * kStripRows);
    const Range first = keys_of(tile, first_row);
    const Range last = keys_of(tile, first_row + kStripRows - 1);
    const int used = last.end - tile.first_key;
    const int blocks = blocks_over(used);
    return {.first_row = first_row,
            .blocks = first_row < rows_of(tile.request) ? blocks : 0,
            .narrow = used + (keys.value() / 2) <= blocks * keys.value(),
            .unmasked = {.begin = last.begin, .end = first.end}};
  }
};

/// The order in which tiles are handed out. One group follows another, so that the tiles running at
/// any time share few heads' keys in L2. But the last groups go together, longest tiles first, so
/// that the launch ends on short ones.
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

  /// Sorted tiles are dealt back and forth, which balances them. Others go round, so that a partly
  /// filled last round falls to the first workers, which also start first.
  [[nodiscard]] TW_HOST_DEVICE int dealt(int round, int worker, int workers) const {
    const bool backwards = sorted_groups > 0 && round % 2 == 1;
    return (round * workers) + (backwards ? workers - 1 - worker : worker);
  }
};

/// So many rounds of sorted tiles even out the workers to within a tenth of a long tile.
inline constexpr int kSortedRounds = 4;

}  // namespace tilewright::cuda::hopper
