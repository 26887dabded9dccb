// Which part of a tile a consumer's warp holds. A consumer accumulates up to five 64 x 64 subtiles:
//
//         16-bit, and small fp8                 large fp8                   wide fp8
//     +-------------+-------------+   +---------------------------+   +--------------------+
//     | consumer 0  | consumer 1  |   | consumer 0, subtiles 0, 1 |   | consumer 0, 0 to 3 |
//     |  subtile 0  |  subtile 0  |   | consumer 1, subtiles 0, 1 |   | consumer 1, 0 to 3 |
//     |  subtile 1  |  subtile 1  |   | consumer 0, subtiles 2, 3 |
//     |     ...     |     ...     |   | consumer 1, subtiles 2, 3 |
#pragma once

#include "cuda/tile/fragment.cuh"
#include "ops/gemm/hopper/config.h"

namespace tilewright::cuda::hopper_gemm {

inline constexpr int kSubtileValues = kSubtile / 2;   ///< In each thread.
inline constexpr int kSubtileBytes = kSubtile * 128;  ///< Of an operand, in a stage.

/// For GateStore, a subtile has eight gates and eight ups in turn. This is where a column would be
/// if it had all its gates first.
TW_DEVICE int without_gate_runs(int column) {
  return (column & 7) | ((column & 8) << 2) | ((column & 48) >> 1);
}

template <Config C>
using Accumulators = Accumulator<C.subtiles * kSubtile>;

template <Config C>
struct WarpTile {
  static constexpr bool kSharesRows = C.transposes() || C.small();

  int consumer, warp;

  /// Where a subtile starts, in the CTA's share of the tile.
  [[nodiscard]] TW_DEVICE int row(int subtile) const {
    if constexpr (C.wide) return kSubtile * consumer;
    return kSubtile * (kSharesRows ? subtile : consumer + (subtile / 2 * 2));
  }
  [[nodiscard]] TW_DEVICE int column(int subtile) const {
    if constexpr (C.wide) return kSubtile * subtile;
    return kSubtile * (kSharesRows ? consumer : subtile % 2);
  }

  /// The first of the 16 rows in which a thread's values 8 * eighth to 8 * eighth + 7 of a subtile
  /// lie. Values past the tile's rows are garbage.
  [[nodiscard]] TW_DEVICE int warp_row(int subtile, int eighth) const {
    return row(subtile) + (kWarpRows * (C.transposes() ? eighth : warp));
  }
};

}  // namespace tilewright::cuda::hopper_gemm
