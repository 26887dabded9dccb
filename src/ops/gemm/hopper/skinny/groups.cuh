// A grouped GEMM's tiles. The host cannot read the offsets, so it launches as many CTAs as they
// could call for, and the spare ones leave at once. Those are scattered through the grid, where
// their neighbours keep memory busy: at its end, they would only delay the next kernel.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/damage.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"
#include "ops/gemm/schedule/group_walk.cuh"

namespace tilewright::cuda::skinny_gemm {

/// For a whole CTA. Gives a tile's columns of the output a bit pattern, in some rows.
TW_DEVICE void fill_rows(const Params& params, int first_column, Range rows, std::uint32_t bits) {
  const Matrix& out = params.problem.out;
  const int end = min(first_column + Tile::out_columns(params), params.problem.out_columns());
  TW_NO_UNROLL for (int row = rows.begin + static_cast<int>(threadIdx.x / 32); row < rows.end;
                    row += static_cast<int>(blockDim.x / 32)) {
    TW_NO_UNROLL for (int column = first_column + lane_index(); column < end; column += 32) {
      static_cast<std::uint16_t*>(out.data)[out.offset(0, row, column)] = bits;
    }
  }
}

/// For a whole CTA, each of whose warps finds the same. False if nothing is left to multiply.
/// The grid is (split, tile across, row of tiles).
TW_DEVICE bool find_in_groups(const Params& params, Tile& tile) {
  const auto slot = static_cast<int>(blockIdx.z * params.scatter % gridDim.z);
  const Boundaries groups = params.problem.groups();
  ptx::pdl_wait();
  const Damage damage = params.problem.checks_offsets() ? warp_find_damage(groups) : Damage{};
  if (damage.exists() && slot == 0 && split_index() == 0) {
    fill_rows(params, tile.first_column, groups.rows_of(damage.first, damage), nan_bits(2));
  }

  const gemm_schedule::Tile found = gemm_schedule::GroupWalk(params, damage)
                                        .find((slot * params.column_tiles.value()) + tile_index());
  tile.batch = found.batch;
  tile.first_row = found.row;
  tile.rows = found.rows;
  tile.first_column = found.column;
  if (found.k_blocks == 0 && split_index() == 0) {
    fill_rows(params, found.column, {.begin = found.row, .end = found.row + found.rows}, 0);
  }
  return found.k_blocks > 0;
}

}  // namespace tilewright::cuda::skinny_gemm
