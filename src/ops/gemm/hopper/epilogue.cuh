// PingPong a tile's sums into activation(alpha * scales * sum + bias + beta * c), in their
// registers. plan.cpp says which of the passes a product needs.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/load.cuh"
#include "cuda/tile/element.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Terms {
 public:
  TW_DEVICE Terms(const Params& params, Seat<C> seat)
      : problem_(params.problem), params_(params), seat_(seat) {}

  /// Before the main loop, so that the factor's scales and c are in L2 by its end.
  TW_DEVICE void prefetch(const Tile& tile) const {
    if (params_.has_factor) {
      const OperandScale& scale = seat_.warp % 2 == 0 ? problem_.a_scale : problem_.b_scale;
      if (is_left_over(scale)) ptx::prefetch(scale.address(tile.batch, 0, 0));
    }
    const Matrix& c = problem_.c;
    if (c.data == nullptr) return;
    const int lane = ptx::fresh_lane_index();
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces; ++piece) {
      const int row = row_at(tile, piece, (kStripRows * seat_.warp) + (lane / 2));
      const std::int64_t offset =
          c.offset(tile.batch, row, column_at(tile, piece, lane % 2 * kPiece / 2));
      ptx::prefetch(static_cast<const std::byte*>(c.data) +
                    (offset * (c.dtype == DType::kFloat32 ? 4 : 2)));
    }
  }

  /// alpha and the scales, if the whole product shares them.
  TW_DEVICE void apply_factor(const Tile& tile, Sums<C>& sums) const {
    const auto of = [&](const OperandScale& scale) {
      const int bytes = is_left_over(scale) ? scale.bytes : 0;
      return decode_scale(
          ptx::load_or(scale.address(tile.batch, 0, 0), bytes, __float_as_uint(1.0F)), bytes);
    };
    const float factor = problem_.alpha * of(problem_.b_scale) * of(problem_.a_scale);
    sums.for_each([&](float& value, int, int) { value *= factor; });
  }

  /// alpha, the scales and the bias, which are the same along a row or a column. They are all
  /// fetched before any is used, so the tile waits for memory once.
  TW_DEVICE void apply_by_line(const Tile tile, Sums<C>& sums) const {
    const OperandScale& down_scale = C.transposes() ? problem_.b_scale : problem_.a_scale;
    const OperandScale& across_scale = C.transposes() ? problem_.a_scale : problem_.b_scale;
    const bool bias_across = (C.transposes() ? problem_.bias.row : problem_.bias.column) != 0;
    const Lines down_factors = scales</*Across=*/false>(tile, down_scale);
    const Lines across_factors = scales</*Across=*/true>(tile, across_scale);
    const Lines bias = bias_across ? biases</*Across=*/true>(tile) : biases</*Across=*/false>(tile);

    const bool scales_across = is_left_over(across_scale) && across_scale.line != 0;
    if (scales_across) hand_round(across_factors, sums, [](float& x, float term) { x *= term; });
    const float common = problem_.alpha * (scales_across ? 1.0F : across_factors.of[0][0]);
    sums.for_each([&](float& value, int half, int i) {
      const int piece = i / Piece::kPerRow;
      value = fmaf(value, common * down_factors.of[piece][half],
                   bias_across ? 0.0F : bias.of[piece][half]);
    });
    if (bias_across) hand_round(bias, sums, [](float& x, float term) { x += term; });
    if (problem_.row_weights != nullptr) apply_row_weights(tile, sums);
  }

  /// c and the activation. A loop cannot index registers, so the pieces go round, and each has a
  /// turn at the front.
  TW_DEVICE void apply_by_value(const Tile tile, Sums<C>& sums) const {
    constexpr int kOthers = (C.pieces - 1) * kPieceValues;
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces; ++piece) {
      Piece front;
      TW_UNROLL for (int i = 0; i < kPieceValues; ++i) front.values[i] = sums.values[i];
      TW_UNROLL for (int i = 0; i < kOthers; ++i) sums.values[i] = sums.values[i + kPieceValues];
      if (seat_.row(piece) < uniform(tile.rows)) {
        add_c(tile, piece, front);
        if (!problem_.gated()) activate(problem_, front.values);
      }
      TW_UNROLL for (int i = 0; i < kPieceValues; ++i) sums.values[kOthers + i] = front.values[i];
    }
  }

 private:
  using Piece = Accumulator<kPiece>;

  /// A term of two lines of each piece. Down wgmma's rows, they are the thread's own two. Across
  /// them, the warp's lanes hold the 64 between them.
  struct Lines {
    float of[C.pieces][2];
  };

  // Of the product, for a place in a piece. Places past an edge repeat the last one.
  [[nodiscard]] TW_DEVICE int row_at(const Tile& tile, int piece, int place) const {
    return tile.row + min(seat_.row(piece) + place, tile.rows - 1);
  }
  [[nodiscard]] TW_DEVICE int column_at(const Tile& tile, int piece, int place) const {
    const int first = first_column(params_, tile) + seat_.column(piece);
    const int shift = params_.sources[kB].line_shift;
    const int ups = shift * (place / (kPiece / 2)) * ((problem_.columns - kPiece) / 2);
    return min((first >> shift) + place + ups, problem_.columns - 1);
  }

  /// Calls load(row or column) for each of the lines.
  template <bool Across, class Load>
  [[nodiscard]] TW_DEVICE Lines gather(const Tile& tile, Load load) const {
    const int lane = ptx::fresh_lane_index();
    Lines lines;
    TW_UNROLL for (int piece = 0; piece < C.pieces; ++piece) {
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        const int place =
            Across ? (32 * i) + lane : (kStripRows * seat_.warp) + fragment_row(lane, i);
        lines.of[piece][i] = load(Across == C.transposes() ? row_at(tile, piece, place)
                                                           : column_at(tile, piece, place));
      }
    }
    return lines;
  }

  template <bool Across>
  [[nodiscard]] TW_DEVICE Lines scales(const Tile& tile, const OperandScale& scale) const {
    if (!is_left_over(scale)) return gather<Across>(tile, [](int) { return 1.0F; });
    Lines lines = gather<Across>(tile, [&](int line) {
      return __uint_as_float(ptx::load_or(scale.address(tile.batch, line, 0), scale.bytes, 0));
    });
    if (params_.has_narrow_scales) [[unlikely]] {
      TW_UNROLL for (int i = 0; i < 2 * C.pieces; ++i) {
        float& value = lines.of[i / 2][i % 2];
        value = decode_scale(__float_as_uint(value), scale.bytes);
      }
    }
    return lines;
  }

  TW_DEVICE void apply_row_weights(const Tile& tile, Sums<C>& sums) const {
    const Lines weights =
        gather</*Across=*/C.transposes()>(tile, [&](int row) { return problem_.row_weights[row]; });
    if constexpr (C.transposes()) {
      hand_round(weights, sums, [](float& x, float weight) { x *= weight; });
    } else {
      sums.for_each([&](float& x, int half, int i) { x *= weights.of[i / Piece::kPerRow][half]; });
    }
  }

  template <bool Across>
  [[nodiscard]] TW_DEVICE Lines biases(const Tile& tile) const {
    const Matrix& bias = problem_.bias;
    Lines lines{};
    with_elements(bias, [&](const auto* data) {
      // One of the two strides is 0.
      lines = gather<Across>(tile, [&](int line) {
        return static_cast<float>(
            data[(tile.batch * bias.batch) + (line * (bias.row + bias.column))]);
      });
    });
    return lines;
  }

  /// Calls combine(value, term) with the terms that other lanes hold.
  template <class Combine>
  static TW_DEVICE void hand_round(const Lines& across, Sums<C>& sums, Combine combine) {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < sums.kPerRow; ++i) {
      const float held = across.of[i / Piece::kPerRow][i / 8 % 2];
      const float term = __shfl_sync(kAllLanes, held, fragment_column(lane, i % 8));
      TW_UNROLL for (int half = 0; half < 2; ++half) combine(sums.at(half, i), term);
    }
  }

  TW_DEVICE void add_c(const Tile& tile, int piece, Piece& values) const {
    const int lane = ptx::fresh_lane_index();
    with_elements(problem_.c, [&](const auto* data) {
      values.for_each([&](float& value, int half, int i) {
        const int down = (kStripRows * seat_.warp) + fragment_row(lane, half);
        const int across = fragment_column(lane, i);
        const std::int64_t offset =
            problem_.c.offset(tile.batch, row_at(tile, piece, C.transposes() ? across : down),
                              column_at(tile, piece, C.transposes() ? down : across));
        value = fmaf(problem_.beta, static_cast<float>(data[offset]), value);
      });
    });
  }

  /// Chooses the type once, so that all of a term's loads are in flight together.
  template <class Use>
  static TW_DEVICE void with_elements(const Matrix& term, Use use) {
    if (term.data == nullptr) return;
    if (term.dtype == DType::kFloat32) {
      use(static_cast<const float*>(term.data));
    } else if (term.dtype == DType::kFloat16) {
      use(static_cast<const Half*>(term.data));
    } else {
      use(static_cast<const BFloat16*>(term.data));
    }
  }

  const GemmProblem& problem_;
  const Params& params_;
  Seat<C> seat_;
};

}  // namespace tilewright::cuda::hopper_gemm
