// The shared memory in which a consumer stages a subtile on its way out: 16 rows for each warp.
#pragma once

#include "cuda/tile/element.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <class Element, int Count>
TW_DEVICE void round_pairs(const float* values, std::uint32_t (&pairs)[Count]) {
  TW_UNROLL for (int i = 0; i < Count; ++i) {
    pairs[i] = pack<Element>(values[2 * i], values[(2 * i) + 1]);
  }
}

template <Config C>
class Staging {
 public:
  TW_DEVICE Staging(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile) {}

  [[nodiscard]] TW_DEVICE std::byte* start() const {
    return shared_memory() + params_.shared.staging(warp_tile_.consumer);
  }

  /// Where this warp's rows of a subtile start in the GEMM.
  [[nodiscard]] TW_DEVICE int row(const Tile& tile, int subtile) const {
    return tile.row + warp_tile_.row(subtile) + (kWarpRows * warp_tile_.warp);
  }
  [[nodiscard]] TW_DEVICE int column(const Tile& tile, int subtile) const {
    return first_column(params_, tile) + warp_tile_.column(subtile);
  }

  /// Between writing a warp's rows and reading them. Other warps write them only in a transposed
  /// tile.
  TW_DEVICE void sync() const {
    C.transposes() ? ptx::named_sync(1 + warp_tile_.consumer, kWarpgroupThreads) : __syncwarp();
  }

 private:
  const Params& params_;
  WarpTile<C> warp_tile_;
};

}  // namespace tilewright::cuda::hopper_gemm
