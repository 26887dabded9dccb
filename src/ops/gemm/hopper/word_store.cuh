// Stores 32-bit sums straight from a transposed tile's accumulators. Eight lanes hold neighbouring
// columns of a row, which fill a sector, so shared memory has nothing to add.
#pragma once

#include "ops/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
TW_DEVICE void store_words(const Params& params, WarpTile<C> warp_tile, const Tile& tile,
                           const Accumulators<C>& acc) {
  const Matrix& out = params.problem.out;
  const int lane = ptx::fresh_lane_index();
  const int first_row = fragment_column(lane, 0);
  const int column = first_column(params, tile) + warp_tile.column(0) +
                     (kWarpRows * warp_tile.warp) + fragment_row(lane, 0);
  const int rows = tile.rows - first_row;
  const int columns = params.problem.columns - column;
  float* to = static_cast<float*>(out.data) + out.offset(tile.batch, tile.row + first_row, column);
  TW_UNROLL for (int i = 0; i < acc.kPerRow; ++i) {
    const int row = fragment_column(0, i);
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      if (row < rows && 8 * half < columns) to[(row * out.row) + (8 * half)] = acc.at(half, i);
    }
  }
}

}  // namespace tilewright::cuda::hopper_gemm
