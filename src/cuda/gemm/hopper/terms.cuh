// Turns a tile's sums into activation(alpha * scales * sum + bias + beta * c), in their registers.
#pragma once

#include "cuda/gemm/activation.cuh"
#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/element.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Terms {
 public:
  TW_DEVICE Terms(const Params& params, Seat<C> seat)
      : problem_(params.problem), params_(params), seat_(seat) {}

  /// Before the main loop, so that c is in L2 by its end.
  TW_DEVICE void prefetch(const Tile& tile) const {
    const Matrix& c = problem_.c;
    if (c.data == nullptr) return;
    const int lane = ptx::fresh_lane_index();
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces(); ++piece) {
      const int row = row_at(tile, piece, (kStripRows * seat_.warp) + (lane / 2));
      const std::int64_t offset =
          c.offset(tile.batch, row, column_at(tile, piece, lane % 2 * kPiece / 2));
      ptx::prefetch(static_cast<const std::byte*>(c.data) +
                    (offset * (c.dtype == DType::kFloat32 ? 4 : 2)));
    }
  }

  /// A loop cannot index registers, so the pieces go round, and each has a turn at the front.
  TW_DEVICE void apply(const Tile tile, Sums<C>& sums) const {
    constexpr int kOthers = (C.pieces() - 1) * kPieceValues;
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces(); ++piece) {
      Piece front;
      TW_UNROLL for (int i = 0; i < kPieceValues; ++i) front.values[i] = sums.values[i];
      TW_UNROLL for (int i = 0; i < kOthers; ++i) sums.values[i] = sums.values[i + kPieceValues];
      if (seat_.row(piece) < uniform(tile.rows)) apply(tile, piece, front);
      TW_UNROLL for (int i = 0; i < kPieceValues; ++i) sums.values[kOthers + i] = front.values[i];
    }
  }

 private:
  using Piece = Accumulator<kPiece>;

  // Of the product, for a place in a piece. Places past an edge repeat the last one.
  [[nodiscard]] TW_DEVICE int row_at(const Tile& tile, int piece, int place) const {
    return tile.row + min(seat_.row(piece) + place, tile.rows - 1);
  }
  [[nodiscard]] TW_DEVICE int column_at(const Tile& tile, int piece, int place) const {
    const int first = first_column(params_, tile) + seat_.column(piece);
    const int shift = params_.b.line_shift;
    const int ups = shift * (place / (kPiece / 2)) * ((problem_.columns - kPiece) / 2);
    return min((first >> shift) + place + ups, problem_.columns - 1);
  }

  /// Calls visit(value, row, column) on each of the thread's values.
  template <class Visit>
  TW_DEVICE void for_each(const Tile& tile, int piece, Piece& values, Visit visit) const {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < Piece::kPerRow; ++i) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int down = (kStripRows * seat_.warp) + fragment_row(lane, half);
        const int across = fragment_column(lane, i);
        visit(values.at(half, i), row_at(tile, piece, C.transposes() ? across : down),
              column_at(tile, piece, C.transposes() ? down : across));
      }
    }
  }

  TW_DEVICE void apply(const Tile& tile, int piece, Piece& values) const {
    values.for_each([&](float& value, int, int) { value *= problem_.alpha; });
    if (is_left_over(problem_.b_scale)) {
      for_each(tile, piece, values, [&](float& value, int, int column) {
        value *= *problem_.b_scale.address(tile.batch, column, 0);
      });
    }
    if (is_left_over(problem_.a_scale)) {
      for_each(tile, piece, values, [&](float& value, int row, int) {
        value *= *problem_.a_scale.address(tile.batch, row, 0);
      });
    }
    TW_NO_UNROLL for (int term = 0; term < 2; ++term) {
      add(tile, piece, term == 0 ? problem_.bias : problem_.c, term == 0 ? 1.0F : problem_.beta,
          values);
    }
    if (!problem_.gated()) activate(problem_, values.values);
  }

  TW_DEVICE void add(const Tile& tile, int piece, const Matrix& term, float weight,
                     Piece& values) const {
    if (term.data == nullptr) return;
    const auto from = [&]<class Element>(const Element* data) {
      for_each(tile, piece, values, [&](float& value, int row, int column) {
        value = fmaf(weight, static_cast<float>(data[term.offset(tile.batch, row, column)]), value);
      });
    };
    if (term.dtype == DType::kFloat32) {
      from(static_cast<const float*>(term.data));
    } else if (term.dtype == DType::kFloat16) {
      from(static_cast<const Half*>(term.data));
    } else {
      from(static_cast<const BFloat16*>(term.data));
    }
  }

  const GemmProblem& problem_;
  const Params& params_;
  Seat<C> seat_;
};

}  // namespace tilewright::cuda::hopper_gemm
