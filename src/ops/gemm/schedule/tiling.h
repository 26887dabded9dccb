// Cuts a product into tiles, and orders them. A `worker` is a cluster, and a `block` of K is what
// one stage holds. This is plain arithmetic, which the tests run on the host.
#pragma once

#include "core/divisor.h"
#include "core/host_device.h"

namespace tilewright::cuda::hopper_gemm {

/// What a worker does next. With no rows it says that the work has ended, and with no blocks, that
/// these rows belong to no group.
struct alignas(16) Tile {
  int batch = 0;  ///< Or group.
  int row = 0, rows = 0;
  int column = 0;  ///< Of b, for the cluster's first block.
  int first_block = 0, blocks = 0;
  int part = 0, parts = 1;  ///< Of a tile that is split along K. The last part adds up the others.
};

/// Tiles one run of rows: a dense product, or a group.
struct Tiling {
  Divisor most_rows;
  int row_step = 1;  ///< A power of two.
  int columns = 0;   ///< Of a whole cluster.
  int column_tiles = 0;
  int band = 1;
  Divisor band_tiles;
  int blocks = 0;

  [[nodiscard]] TW_HOST_DEVICE int row_tiles(int rows) const {
    return (rows + most_rows.value() - 1) / most_rows;
  }
  [[nodiscard]] TW_HOST_DEVICE int count(int rows) const { return row_tiles(rows) * column_tiles; }

  /// Rows are shared out evenly: 320 become two tiles of 160, not 256 and 64.
  [[nodiscard]] TW_HOST_DEVICE int height(int rows) const {
    return (ceil_div(rows, row_tiles(rows)) + row_step - 1) & -row_step;
  }

  /// Tiles go down a band of rows, then across, so that those in flight share their operands in L2.
  /// Every other band runs backwards, and so starts with the columns that are still there.
  [[nodiscard]] TW_HOST_DEVICE Tile tile(int batch, int first_row, int rows, int index) const {
    const int pitch = height(rows);
    const int band_index = index / band_tiles;
    const int in_band = index % band_tiles;
    const int band_rows = min(band, row_tiles(rows) - (band_index * band));
    const int across = in_band / band_rows;
    const int row = ((band_index * band) + (in_band % band_rows)) * pitch;
    return {.batch = batch,
            .row = first_row + row,
            .rows = min(pitch, rows - row),
            .column = (band_index % 2 == 0 ? across : column_tiles - 1 - across) * columns,
            .blocks = blocks};
  }
};

/// Deals the tiles of a dense product to workers in turn. Those of the last round, which may be too
/// few to go round, can be split along K.
struct DenseOrder {
  Divisor product_tiles;
  int whole = 0;  ///< Tiles that are not split.
  int split = 0;
  int parts = 1;
  /// Of each part but the last, which takes more, as the others still have to hand over their sums.
  int part_blocks = 0;

  /// The first band's whole tiles. Most workers start with one, and the launch waits for that, so
  /// they are found in a few instructions.
  struct FirstBand {
    int items = 0;
    Divisor band;
    int rows = 0, height = 0;
  } first_band;

  [[nodiscard]] TW_HOST_DEVICE bool in_first_band(int item) const {
    return item < first_band.items;
  }
  [[nodiscard]] TW_HOST_DEVICE Tile of_first_band(const Tiling& tiling, int item) const {
    const int row = item % first_band.band * first_band.height;
    return {.row = row,
            .rows = min(first_band.height, first_band.rows - row),
            .column = item / first_band.band * tiling.columns,
            .blocks = tiling.blocks};
  }

  [[nodiscard]] TW_HOST_DEVICE int items() const { return whole + (split * parts); }

  /// A tile's last part goes to a later worker than its others. Blocks start in order, so whoever
  /// waits, waits for a block that is running.
  [[nodiscard]] TW_HOST_DEVICE Tile at(const Tiling& tiling, int rows, int item) const {
    if (in_first_band(item)) return of_first_band(tiling, item);
    if (item >= items()) return {};
    const int index = item < whole ? item : whole + ((item - whole) % split);
    Tile tile = tiling.tile(index / product_tiles, 0, rows, index % product_tiles);
    if (item >= whole) {
      tile.part = (item - whole) / split;
      tile.parts = parts;
      tile.first_block = tile.part * part_blocks;
      tile.blocks = tile.part + 1 < parts ? part_blocks : tiling.blocks - tile.first_block;
    }
    return tile;
  }
};

}  // namespace tilewright::cuda::hopper_gemm
