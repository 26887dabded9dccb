// The arithmetic of a persistent tile scheduler: it cuts a GEMM into tiles, rasterises them and
// splits them along K. It serves any GPU, and the tests run it on the host.
//
// A worker is a CTA or a cluster that computes one tile after another. A wave is one tile for each
// worker. A k-block is the part of K that one pipeline stage holds.
#pragma once

#include "core/divisor.h"
#include "core/host_device.h"

namespace tilewright::cuda::gemm_schedule {

/// A tile's part in split-K. Its last split adds up the partials that the others store.
enum class Split : int { kNone, kStores, kAdds };  // NOLINT(performance-enum-size): copied as words

/// What a worker does next. With no rows it says that the work has ended, and with no k-blocks,
/// that these rows belong to no group.
struct alignas(16) Tile {
  int batch = 0;  ///< Or the group.
  int row = 0, rows = 0;
  int column = 0;  ///< Of b, for the worker's first CTA.
  int first_k_block = 0, k_blocks = 0;
  Split split = Split::kNone;
  int partial = 0;  ///< The one that it stores, or the first that it adds.
};

/// Cuts one run of rows into tiles: a dense GEMM, or one group of a grouped GEMM.
struct Tiling {
  Divisor most_rows;  ///< In a tile.
  int row_step = 1;   ///< Heights are multiples of this power of two.
  int columns = 0;    ///< In a tile, over all of a worker's CTAs.
  int column_tiles = 0;
  int raster_height = 1;  ///< Rows of tiles in a raster group.
  Divisor raster_tiles;   ///< Tiles in a raster group.
  int k_blocks = 0;

  [[nodiscard]] TW_HOST_DEVICE int row_tiles(int rows) const {
    return (rows + most_rows.value() - 1) / most_rows;
  }
  [[nodiscard]] TW_HOST_DEVICE int count(int rows) const { return row_tiles(rows) * column_tiles; }

  /// Rows are shared out evenly: 320 become two tiles of 160, not 256 and 64.
  [[nodiscard]] TW_HOST_DEVICE int height(int rows) const {
    return (ceil_div(rows, row_tiles(rows)) + row_step - 1) & -row_step;
  }

  /// Rasterisation: tiles go down a raster group's rows, then across, so that those in flight share
  /// their operands in L2. Every other raster group runs backwards, and so starts with the columns
  /// that are still there.
  [[nodiscard]] TW_HOST_DEVICE Tile tile(int batch, int first_row, int rows, int index) const {
    const int pitch = height(rows);
    const int raster_group = index / raster_tiles;
    const int in_raster_group = index % raster_tiles;
    const int tiles_down = min(raster_height, row_tiles(rows) - (raster_group * raster_height));
    const int across = in_raster_group / tiles_down;
    const int row = ((raster_group * raster_height) + (in_raster_group % tiles_down)) * pitch;
    return {.batch = batch,
            .row = first_row + row,
            .rows = min(pitch, rows - row),
            .column = (raster_group % 2 == 0 ? across : column_tiles - 1 - across) * columns,
            .k_blocks = k_blocks};
  }
};

/// The static schedule of a dense GEMM: worker w takes items w, w + workers and so on, until one
/// has no rows. Only the last wave is split along K, if it has too few tiles for the workers. Each
/// of its tiles then has an owner, and the other workers are helpers, which take the first k-blocks
/// off the owners' hands. If they are too few, each helps several tiles in turn, as in stream-K:
///
///     helper    | tile 0 | tile 1 | tile 2 |
///     owner 0   |          tile 0          | adds the partial
struct PersistentOrder {
  int workers = 0;
  Divisor gemm_tiles;   ///< In each GEMM of a batch.
  int whole_tiles = 0;  ///< They come first, and are not split.
  int split_tiles = 0;
  int splits = 1;  ///< Of each split tile. A tile's partials lie `split_tiles` apart.
  int helpers = 0;
  int helper_k_blocks = 0;  ///< In each partial.

  /// The first raster group's whole tiles. Most workers start with one, and the first load waits
  /// for its coordinates, so they are found in a few instructions.
  struct FirstRasterGroup {
    int items = 0;
    Divisor raster_height;
    int rows = 0, height = 0;
  } first_raster;

  [[nodiscard]] TW_HOST_DEVICE bool in_first_raster(int item) const {
    return item < first_raster.items;
  }
  [[nodiscard]] TW_HOST_DEVICE Tile of_first_raster(const Tiling& tiling, int item) const {
    const int row = item % first_raster.raster_height * first_raster.height;
    return {.row = row,
            .rows = min(first_raster.height, first_raster.rows - row),
            .column = item / first_raster.raster_height * tiling.columns,
            .k_blocks = tiling.k_blocks};
  }

  [[nodiscard]] TW_HOST_DEVICE int partials() const { return split_tiles * (splits - 1); }
  [[nodiscard]] TW_HOST_DEVICE int owner_k_blocks(const Tiling& tiling) const {
    return tiling.k_blocks - ((splits - 1) * helper_k_blocks);
  }

  /// Owners wait for helpers, which are earlier workers. CTAs start in order, so one only waits for
  /// CTAs that are running, and cannot deadlock.
  [[nodiscard]] TW_HOST_DEVICE Tile at(const Tiling& tiling, int rows, int item) const {
    if (in_first_raster(item)) return of_first_raster(tiling, item);
    if (item < whole_tiles) return nth(tiling, rows, item);
    if (split_tiles == 0) return {};
    const int turn = (item - whole_tiles) / workers;
    const int worker = item - whole_tiles - (turn * workers);
    const bool helps = worker < helpers;
    const int partial = helps ? worker + (turn * helpers) : worker - helpers;
    if (helps ? partial >= partials() : turn > 0 || partial >= split_tiles) return {};

    Tile tile = nth(tiling, rows, whole_tiles + (partial % split_tiles));
    tile.split = helps ? Split::kStores : Split::kAdds;
    tile.partial = partial;
    tile.first_k_block = (helps ? partial / split_tiles : splits - 1) * helper_k_blocks;
    tile.k_blocks = helps ? helper_k_blocks : owner_k_blocks(tiling);
    return tile;
  }

 private:
  [[nodiscard]] TW_HOST_DEVICE Tile nth(const Tiling& tiling, int rows, int index) const {
    return tiling.tile(index / gemm_tiles, 0, rows, index % gemm_tiles);
  }
};

}  // namespace tilewright::cuda::gemm_schedule
