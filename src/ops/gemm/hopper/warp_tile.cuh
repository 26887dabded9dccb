// Which part of a tile a consumer holds. Its sums are up to five pieces of 64 x 64:
//
//        16-bit, and small fp8               large fp8
//     +------------+------------+     +------------+------------+
//     | consumer 0 | consumer 1 |     | consumer 0, pieces 0, 1 |
//     |  piece 0   |  piece 0   |     | consumer 1, pieces 0, 1 |
//     |  piece 1   |  piece 1   |     | consumer 0, pieces 2, 3 |
//     |    ...     |    ...     |     | consumer 1, pieces 2, 3 |
#pragma once

#include "cuda/tile/fragment.cuh"
#include "ops/gemm/hopper/config.h"

namespace tilewright::cuda::hopper_gemm {

inline constexpr int kPieceValues = kPiece / 2;   ///< In each thread.
inline constexpr int kPieceBytes = kPiece * 128;  ///< Of an operand, in a stage.

template <Config C>
using Sums = Accumulator<C.pieces * kPiece>;

template <Config C>
struct Seat {
  static constexpr bool kSharesRows = C.transposes() || C.small();

  int consumer, warp;

  /// Where a piece starts, in the block's share of the tile.
  [[nodiscard]] TW_DEVICE int row(int piece) const {
    return kPiece * (kSharesRows ? piece : consumer + (piece / 2 * 2));
  }
  [[nodiscard]] TW_DEVICE int column(int piece) const {
    return kPiece * (kSharesRows ? consumer : piece % 2);
  }

  /// The first row behind eight of this warp's values. Those past the tile's rows mean nothing.
  [[nodiscard]] TW_DEVICE int strip_row(int piece, int eighth) const {
    return row(piece) + (kStripRows * (C.transposes() ? eighth : warp));
  }
};

}  // namespace tilewright::cuda::hopper_gemm
