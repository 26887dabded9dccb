// Where a consumer puts a piece of its result on the way out: a strip of 16 rows for each warp.
#pragma once

#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Staging {
 public:
  TW_DEVICE Staging(const Params& params, Seat<C> seat) : params_(params), seat_(seat) {}

  [[nodiscard]] TW_DEVICE std::byte* start() const {
    return shared_memory() + params_.shared.staging(seat_.consumer);
  }

  /// Where this warp's strip of a piece starts in the product.
  [[nodiscard]] TW_DEVICE int row(const Tile& tile, int piece) const {
    return tile.row + seat_.row(piece) + (kStripRows * seat_.warp);
  }
  [[nodiscard]] TW_DEVICE int column(const Tile& tile, int piece) const {
    return first_column(params_, tile) + seat_.column(piece);
  }

  /// Between writing a strip and reading it. Only in a transposed piece do other warps write it.
  TW_DEVICE void sync() const {
    C.transposes() ? ptx::named_sync(1 + seat_.consumer, kWarpgroupThreads) : __syncwarp();
  }

 private:
  const Params& params_;
  Seat<C> seat_;
};

}  // namespace tilewright::cuda::hopper_gemm
