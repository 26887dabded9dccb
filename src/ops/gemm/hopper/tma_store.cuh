// The usual end of the epilogue: round to 16 bits, and leave the rest to TMA, which stores during
// the next tile's mainloop. Each warp sends off its 16 rows of each subtile.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tile/element.cuh"
#include "ops/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class TmaStore {
 public:
  TW_DEVICE TmaStore(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile), staging_(params, warp_tile) {}

  TW_DEVICE void run(const Tile tile, const Accumulators<C>& acc) const {
    TW_UNROLL for (int first = 0; first < C.subtiles; first += kTogether) {
      if (warp_tile_.row(first) >= tile.rows) break;
      std::uint32_t pairs[kTogether * kSubtileValues / 2];
      const float* values = acc.values + (first * kSubtileValues);
      params_.problem.out.dtype == DType::kFloat16 ? round<Half>(values, pairs)
                                                   : round<BFloat16>(values, pairs);
      ptx::tma_wait_for_sources();
      staging_.sync();
      auto* staged = reinterpret_cast<Subtile*>(staging_.start());
      stage(tile, first, pairs, staged);
      ptx::fence_async_proxy();
      staging_.sync();
      send(tile, first, staged);
    }
  }

 private:
  using Subtile = SharedTile<kSubtile, kSubtile>;
  static constexpr int kTogether = C.staged_subtiles();

  template <class Element, int Count>
  static TW_DEVICE void round(const float* values, std::uint32_t (&pairs)[Count]) {
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      pairs[i] = pack<Element>(values[2 * i], values[(2 * i) + 1]);
    }
  }

  [[nodiscard]] TW_DEVICE bool swap_ab() const { return C.transposes() && params_.shape.swap_ab; }

  /// A 16-bit kernel's accumulators hold the tile's transpose, so stmatrix transposes them back.
  /// Under swap-AB the two transposes cancel.
  TW_DEVICE void stage(const Tile& tile, int first, const std::uint32_t* pairs,
                       Subtile* staged) const {
    const auto for_each_fragment = [&](auto store) {
      TW_UNROLL for (int i = 0; i < 4 * kTogether; ++i) {
        if (warp_tile_.warp_row(first + (i / 4), i % 4) < tile.rows) store(i, pairs + (4 * i));
      }
    };
    if (C.transposes() && !swap_ab()) {
      const int lane = ptx::fresh_lane_index();
      const std::uint32_t address =
          staged->address() +
          Subtile::offset((lane & 7) + (lane >> 4 << 3), (16 * warp_tile_.warp) + (lane & 8));
      for_each_fragment([&](int i, const std::uint32_t* four) {
        ptx::store_matrices_transposed(address + (i * kWarpRowsBytes), four);
      });
    } else {
      const std::uint32_t address = staged->fragment_address(kWarpRows * warp_tile_.warp);
      for_each_fragment([&](int i, const std::uint32_t* four) {
        ptx::store_matrices(Subtile::shifted(address, 16 * (i % 4)) + (i / 4 * Subtile::kBytes),
                            four);
      });
    }
  }

  /// What the tile owns of a warp's 16 x 64 values, in the rows and columns of the caller's output.
  struct WarpRows {
    int row, rows, column, columns;
  };

  [[nodiscard]] TW_DEVICE WarpRows warp_rows_of(const Tile& tile, int subtile) const {
    const int offset = kWarpRows * warp_tile_.warp;
    const int row = tile.row + warp_tile_.row(subtile) + (swap_ab() ? 0 : offset);
    const int column = staging_.column(tile, subtile) + (swap_ab() ? offset : 0);
    const int rows = tile.row + tile.rows - row;
    const int columns = params_.problem.columns - column;
    return swap_ab() ? WarpRows{column, columns, row, rows} : WarpRows{row, rows, column, columns};
  }

  /// TMA clips a box at the tensor's edges, but not at a tile's. Ragged boxes take plain stores.
  TW_DEVICE void send(const Tile& tile, int first, Subtile* staged) const {
    const int batch = params_.problem.grouped ? 0 : tile.batch;
    const bool leads = ptx::elect();
    unsigned ragged = 0;
    TW_UNROLL for (int i = 0; i < kTogether; ++i) {
      const WarpRows own = warp_rows_of(tile, first + i);
      const bool exists = own.rows > 0 && own.columns > 0;
      const bool is_box =
          swap_ab() ? own.columns >= kSubtile : own.rows >= kWarpRows || !params_.problem.grouped;
      if (exists && !is_box) ragged |= 1U << i;
      if (exists && is_box && leads) {
        ptx::tma_store(params_.out_map, {.column = own.column, .second = own.row, .fourth = batch},
                       staged[i].address() + (warp_tile_.warp * kWarpRowsBytes),
                       ptx::CachePolicy::kNormal);
      }
    }
    __syncwarp();
    ptx::tma_commit_stores();
    if (ragged == 0) [[likely]]
      return;
    TW_NO_UNROLL for (int i = 0; i < kTogether; ++i) {
      if ((ragged & (1U << i)) != 0) store_ragged(staged[i], batch, warp_rows_of(tile, first + i));
    }
  }

  TW_DEVICE void store_ragged(Subtile& staged, int batch, const WarpRows& own) const {
    const Matrix& out = params_.problem.out;
    const std::int64_t pitch = swap_ab() ? out.column : out.row;
    const int lane = ptx::fresh_lane_index();
    const int column = lane % 8 * 8;
    Half* to = static_cast<Half*>(out.data) + (batch * out.batch) + own.column + column;
    TW_UNROLL for (int i = 0; i < kWarpRows; i += 4) {
      const int row = i + (lane / 8);
      const uint4 chunk = staged.chunk((kWarpRows * warp_tile_.warp) + row, column);
      if (row < own.rows && column < own.columns) {
        *reinterpret_cast<uint4*>(to + ((own.row + row) * pitch)) = chunk;
      }
    }
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
