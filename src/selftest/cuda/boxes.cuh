// Fills shared tiles from a row-major matrix by TMA, for the Hopper and Blackwell forms.
#pragma once

#include <cstddef>

#include "cuda/ptx/tma.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace tilewright::cuda::selftest {

template <class Storage>
TW_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) std::byte swizzled_memory[];
  return reinterpret_cast<Storage&>(swizzled_memory);
}

/// All threads call this. `full` then takes one arrival for each tile.
TW_DEVICE void expect_tiles(ptx::Mbarrier& full, int tiles) {
  if (threadIdx.x == 0) {
    full.init(tiles);
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
}

/// One thread calls this.
template <class Tile>
TW_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, int first_row, ptx::Mbarrier& full) {
  full.arrive_expecting(Tile::kBytes);
  TW_UNROLL for (int column = 0; column < Tile::kColumns; column += kPanelColumns) {
    ptx::tma_load(tile.address() + Tile::offset(0, column), map, {column, first_row, 0, 0}, full,
                  ptx::CachePolicy::kNormal);
  }
}

}  // namespace tilewright::cuda::selftest
