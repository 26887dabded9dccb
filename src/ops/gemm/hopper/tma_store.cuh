// The usual end of the epilogue: round to 16 bits, and leave the rest to TMA, which stores during
// the next tile's mainloop. Each warp sends off its 16 rows of each subtile.
#pragma once

#include <bit>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/chunk.cuh"
#include "ops/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class TmaStore {
 public:
  TW_DEVICE TmaStore(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile), staging_(params, warp_tile) {}

  TW_DEVICE void run(const Tile tile, Accumulators<C>& acc) const {
    TW_UNROLL for (int first = 0; first < C.subtiles; first += kTogether) {
      if (warp_tile_.row(first) >= tile.rows) break;
      auto* staged = reinterpret_cast<Subtile*>(staging_.start());
      float* values = acc.values + (first * kSubtileValues);
      if (params_.stages_c) [[unlikely]] {
        add_c(tile, first, values, staged);
      }
      std::uint32_t pairs[kTogether * kSubtileValues / 2];
      params_.problem.out.dtype == DType::kFloat16 ? round_pairs<Half>(values, pairs)
                                                   : round_pairs<BFloat16>(values, pairs);
      ptx::tma_wait_for_sources();
      staging_.sync();
      for_each_fragment(tile, first, staged, [&](int i, std::uint32_t address, bool transposed) {
        transposed ? ptx::store_matrices_transposed(address, pairs + (4 * i))
                   : ptx::store_matrices(address, pairs + (4 * i));
      });
      ptx::fence_async_proxy();
      staging_.sync();
      send(tile, first, staged);
    }
  }

 private:
  using Subtile = SharedTile<kSubtile, kSubtile>;
  static constexpr int kTogether = C.staged_subtiles();

  [[nodiscard]] TW_DEVICE bool swap_ab() const { return C.transposes() && params_.shape.swap_ab; }

  /// Calls visit(i, address, transposed) for each run of eight accumulators, with what stmatrix or
  /// ldmatrix needs to move it. A 16-bit kernel's accumulators hold the tile's transpose, and under
  /// swap-AB the two transposes cancel.
  template <class Visit>
  TW_DEVICE void for_each_fragment(const Tile& tile, int first, const Subtile* staged,
                                   Visit visit) const {
    const auto for_existing = [&](auto use) {
      TW_UNROLL for (int i = 0; i < 4 * kTogether; ++i) {
        if (warp_tile_.warp_row(first + (i / 4), i % 4) < tile.rows) use(i);
      }
    };
    if (C.transposes() && !swap_ab()) {
      const int lane = ptx::fresh_lane_index();
      const std::uint32_t address =
          staged->address() +
          Subtile::offset((lane & 7) + (lane >> 4 << 3), (16 * warp_tile_.warp) + (lane & 8));
      for_existing([&](int i) { visit(i, address + (i * kWarpRowsBytes), true); });
    } else {
      const std::uint32_t address = staged->fragment_address(kWarpRows * warp_tile_.warp);
      for_existing([&](int i) {
        visit(i, Subtile::shifted(address, 16 * (i % 4)) + (i / 4 * Subtile::kBytes), false);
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

  /// c comes in by the way that the output goes out: whole rows to the staging area, and from there
  /// to the accumulators' layout.
  TW_DEVICE void add_c(const Tile& tile, int first, float* values, Subtile* staged) const {
    ptx::tma_wait_for_sources();
    staging_.sync();
    TW_NO_UNROLL for (int i = 0; i < kTogether; ++i) {
      for_each_chunk(params_.problem.c, tile.batch, warp_rows_of(tile, first + i), staged[i],
                     [](const uint4* global, const uint4& shared) {
                       ptx::copy_async<16>(ptx::shared_address(&shared), global, true);
                     });
    }
    ptx::wait_for_copies();
    staging_.sync();
    Chunk<Half> chunks[4 * kTogether] = {};
    for_each_fragment(tile, first, staged, [&](int i, std::uint32_t address, bool transposed) {
      transposed ? ptx::load_matrices_transposed(chunks[i].words, address)
                 : ptx::load_matrices(chunks[i].words, address);
    });
    const auto add = [&]<class Element>(Element /*type*/) {
      TW_UNROLL for (int i = 0; i < 4 * kTogether; ++i) {
        float terms[kChunkSize];
        std::bit_cast<Chunk<Element>>(chunks[i]).to(terms);
        TW_UNROLL for (int j = 0; j < kChunkSize; ++j) {
          values[(8 * i) + j] = fmaf(params_.problem.beta, terms[j], values[(8 * i) + j]);
        }
      }
    };
    params_.problem.c.dtype == DType::kFloat16 ? add(Half{}) : add(BFloat16{});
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
      if ((ragged & (1U << i)) == 0) continue;
      for_each_chunk(params_.problem.out, batch, warp_rows_of(tile, first + i), staged[i],
                     [](uint4* global, const uint4& shared) { *global = shared; });
    }
  }

  /// Calls visit(place in the matrix, place in the staging area) on each 16 bytes of a warp's rows.
  template <class Visit>
  TW_DEVICE void for_each_chunk(const Matrix& matrix, int batch, const WarpRows& own,
                                Subtile& staged, Visit visit) const {
    const std::int64_t pitch = swap_ab() ? matrix.column : matrix.row;
    const int lane = ptx::fresh_lane_index();
    const int column = lane % 8 * 8;
    Half* start = static_cast<Half*>(matrix.data) + (batch * matrix.batch) + own.column + column;
    TW_UNROLL for (int i = 0; i < kWarpRows; i += 4) {
      const int row = i + (lane / 8);
      if (row >= own.rows || column >= own.columns) continue;
      visit(reinterpret_cast<uint4*>(start + ((own.row + row) * pitch)),
            staged.chunk((kWarpRows * warp_tile_.warp) + row, column));
    }
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
