// The usual end of a tile: round to 16 bits, and leave the rest to TMA, which stores while the next
// tile is multiplied. Each warp sends off one strip of each piece.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tile/element.cuh"
#include "ops/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class PlainEpilogue {
 public:
  TW_DEVICE PlainEpilogue(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), staging_(params, seat) {}

  TW_DEVICE void run(const Tile tile, const Sums<C>& sums) const {
    TW_UNROLL for (int first = 0; first < C.pieces; first += kTogether) {
      if (seat_.row(first) >= tile.rows) break;
      std::uint32_t pairs[kTogether * kPieceValues / 2];
      const float* values = sums.values + (first * kPieceValues);
      params_.problem.out.dtype == DType::kFloat16 ? round<Half>(values, pairs)
                                                   : round<BFloat16>(values, pairs);
      ptx::tma_wait_for_sources();
      staging_.sync();
      auto* staged = reinterpret_cast<Piece*>(staging_.start());
      stage(tile, first, pairs, staged);
      ptx::fence_async_proxy();
      staging_.sync();
      send(tile, first, staged);
    }
  }

 private:
  using Piece = SharedTile<kPiece, kPiece>;
  static constexpr int kTogether = C.staged_pieces();

  template <class Element, int Count>
  static TW_DEVICE void round(const float* values, std::uint32_t (&pairs)[Count]) {
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      pairs[i] = pack<Element>(values[2 * i], values[(2 * i) + 1]);
    }
  }

  [[nodiscard]] TW_DEVICE bool turned() const { return C.transposes() && params_.shape.turned; }

  /// The sums of a 16-bit product are transposed, unless the product has been turned as well.
  TW_DEVICE void stage(const Tile& tile, int first, const std::uint32_t* pairs,
                       Piece* staged) const {
    const auto for_each_strip = [&](auto store) {
      TW_UNROLL for (int i = 0; i < 4 * kTogether; ++i) {
        if (seat_.strip_row(first + (i / 4), i % 4) < tile.rows) store(i, pairs + (4 * i));
      }
    };
    if (C.transposes() && !turned()) {
      const int lane = ptx::fresh_lane_index();
      const std::uint32_t address =
          staged->address() +
          Piece::offset((lane & 7) + (lane >> 4 << 3), (16 * seat_.warp) + (lane & 8));
      for_each_strip([&](int i, const std::uint32_t* four) {
        ptx::store_matrices_transposed(address + (i * kStripBytes), four);
      });
    } else {
      const std::uint32_t address = staged->fragment_address(kStripRows * seat_.warp);
      for_each_strip([&](int i, const std::uint32_t* four) {
        ptx::store_matrices(Piece::shifted(address, 16 * (i % 4)) + (i / 4 * Piece::kBytes), four);
      });
    }
  }

  /// What the tile owns of a warp's strip, in the rows and columns of the caller's output.
  struct Strip {
    int row, rows, column, columns;
  };

  [[nodiscard]] TW_DEVICE Strip strip_of(const Tile& tile, int piece) const {
    const int offset = kStripRows * seat_.warp;
    const int row = tile.row + seat_.row(piece) + (turned() ? 0 : offset);
    const int column = staging_.column(tile, piece) + (turned() ? offset : 0);
    const int rows = tile.row + tile.rows - row;
    const int columns = params_.problem.columns - column;
    return turned() ? Strip{column, columns, row, rows} : Strip{row, rows, column, columns};
  }

  /// TMA stops at the tensor's edges, but not at a tile's.
  TW_DEVICE void send(const Tile& tile, int first, Piece* staged) const {
    const int batch = params_.problem.grouped ? 0 : tile.batch;
    const bool leads = ptx::elect();
    unsigned ragged = 0;
    TW_UNROLL for (int i = 0; i < kTogether; ++i) {
      const Strip strip = strip_of(tile, first + i);
      const bool exists = strip.rows > 0 && strip.columns > 0;
      const bool is_box =
          turned() ? strip.columns >= kPiece : strip.rows >= kStripRows || !params_.problem.grouped;
      if (exists && !is_box) ragged |= 1U << i;
      if (exists && is_box && leads) {
        ptx::tma_store(params_.out_map,
                       {.column = strip.column, .second = strip.row, .fourth = batch},
                       staged[i].address() + (seat_.warp * kStripBytes), ptx::CachePolicy::kNormal);
      }
    }
    __syncwarp();
    ptx::tma_commit_stores();
    if (ragged == 0) [[likely]]
      return;
    TW_NO_UNROLL for (int i = 0; i < kTogether; ++i) {
      if ((ragged & (1U << i)) != 0) send_by_hand(staged[i], batch, strip_of(tile, first + i));
    }
  }

  TW_DEVICE void send_by_hand(Piece& staged, int batch, const Strip& strip) const {
    const Matrix& out = params_.problem.out;
    const std::int64_t pitch = turned() ? out.column : out.row;
    const int lane = ptx::fresh_lane_index();
    const int column = lane % 8 * 8;
    Half* to = static_cast<Half*>(out.data) + (batch * out.batch) + strip.column + column;
    TW_UNROLL for (int i = 0; i < kStripRows; i += 4) {
      const int row = i + (lane / 8);
      const uint4 chunk = staged.chunk((kStripRows * seat_.warp) + row, column);
      if (row < strip.rows && column < strip.columns) {
        *reinterpret_cast<uint4*>(to + ((strip.row + row) * pitch)) = chunk;
      }
    }
  }

  const Params& params_;
  Seat<C> seat_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
