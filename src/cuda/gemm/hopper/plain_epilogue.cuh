// The usual end of a tile: scale, add a bias, round to 16 bits, and leave the rest to TMA, which
// stores while the next tile is multiplied. Each warp sends off one strip of each piece.
#pragma once

#include "cuda/gemm/hopper/staging.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/element.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class PlainEpilogue {
 public:
  TW_DEVICE PlainEpilogue(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), staging_(params, seat) {}

  TW_DEVICE void run(const Tile tile, const Sums<C>& sums) const {
    LineTerms terms;
    TW_UNROLL for (int first = 0; first < C.pieces(); first += kTogether) {
      if (seat_.row(first) >= tile.rows) break;
      if (first == 0 || !C.transposes()) terms = terms_of(tile, first);
      std::uint32_t pairs[kTogether * kPieceValues / 2];
      const float* values = sums.values + (first * kPieceValues);
      params_.problem.out.dtype == DType::kFloat16 ? round<Half>(values, terms, pairs)
                                                   : round<BFloat16>(values, terms, pairs);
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
  static constexpr int kTogether = C.small ? 1 : 2;

  /// They vary only from one of wgmma's rows to the next, and a thread has two.
  struct LineTerms {
    float factors[2], biases[2];
  };

  [[nodiscard]] TW_DEVICE LineTerms terms_of(const Tile& tile, int piece) const {
    const GemmProblem& problem = params_.problem;
    const auto scale = [&](const OperandScale& of, int line) {
      return is_left_over(of) ? of.at(tile.batch, line) : 1.0F;
    };
    LineTerms terms{.factors = {problem.alpha, problem.alpha}};
    if (params_.terms == TermsBy::kOwnPass) return {.factors = {1.0F, 1.0F}};
    if (params_.terms == TermsBy::kNobody) return terms;
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int line = (kStripRows * seat_.warp) + fragment_row(ptx::fresh_lane_index(), half);
      const int row = C.transposes() ? 0 : tile.row + min(seat_.row(piece) + line, tile.rows - 1);
      const int column =
          C.transposes() ? min(staging_.column(tile, piece) + line, problem.columns - 1) : 0;
      terms.factors[half] *= scale(problem.a_scale, row) * scale(problem.b_scale, column);
      if (problem.bias.data != nullptr) {
        terms.biases[half] = load_float(problem.bias, problem.bias.offset(tile.batch, row, column));
      }
    }
    return terms;
  }

  template <class Element, int Count>
  static TW_DEVICE void round(const float* values, const LineTerms& terms,
                              std::uint32_t (&pairs)[Count]) {
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      const auto finish = [&](float sum) {
        return fmaf(sum, terms.factors[i % 2], terms.biases[i % 2]);
      };
      pairs[i] = pack<Element>(finish(values[2 * i]), finish(values[(2 * i) + 1]));
    }
  }

  TW_DEVICE void stage(const Tile& tile, int first, const std::uint32_t* pairs,
                       Piece* staged) const {
    const int lane = ptx::fresh_lane_index();
    const std::uint32_t address =
        C.transposes() ? staged->address() + Piece::offset((lane & 7) + (lane >> 4 << 3),
                                                           (16 * seat_.warp) + (lane & 8))
                       : staged->fragment_address(kStripRows * seat_.warp);
    TW_UNROLL for (int i = 0; i < 4 * kTogether; ++i) {
      if (seat_.strip_row(first + (i / 4), i % 4) >= tile.rows) continue;
      if constexpr (C.transposes()) {
        ptx::store_matrices_transposed(address + (i * kStripBytes), pairs + (4 * i));
      } else {
        ptx::store_matrices(Piece::shifted(address, 16 * (i % 4)) + (i / 4 * Piece::kBytes),
                            pairs + (4 * i));
      }
    }
  }

  TW_DEVICE void send(const Tile& tile, int first, Piece* staged) const {
    const bool grouped = params_.problem.grouped;
    const bool leads = ptx::elect();
    TW_UNROLL for (int i = 0; i < kTogether; ++i) {
      const int row = staging_.row(tile, first + i);
      const int rows = tile.row + tile.rows - row;
      const int column = staging_.column(tile, first + i);
      if (rows <= 0) break;
      if (grouped && rows < kStripRows) {
        send_rows(staged[i], row, rows, column);
      } else if (leads) {
        ptx::tma_store(params_.out_map,
                       {.column = column, .second = row, .fourth = grouped ? 0 : tile.batch},
                       staged[i].address() + (seat_.warp * kStripBytes), ptx::CachePolicy::kNormal);
      }
    }
    __syncwarp();
    ptx::tma_commit_stores();
  }

  /// TMA stops at the tensor's end, but not at a group's.
  TW_DEVICE void send_rows(Piece& staged, int row, int rows, int column) const {
    const GemmProblem& problem = params_.problem;
    const int lane = ptx::fresh_lane_index();
    const int in_piece = lane % 8 * 8;
    TW_NO_UNROLL for (int r = lane / 8; r < rows && column + in_piece < problem.columns; r += 4) {
      Half* to =
          static_cast<Half*>(problem.out.data) + problem.out.offset(0, row + r, column + in_piece);
      *reinterpret_cast<uint4*>(to) = staged.chunk((kStripRows * seat_.warp) + r, in_piece);
    }
  }

  const Params& params_;
  Seat<C> seat_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
