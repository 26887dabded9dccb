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

  TW_DEVICE void run(const Tile tile, const Sums<C>& sums) {
    TW_UNROLL for (int piece = 0; piece < C.pieces(); ++piece) {
      if (seat_.row(piece) >= tile.rows) break;
      std::uint32_t pairs[kPieceValues / 2];
      round(tile, piece, sums.values + (piece * kPieceValues), pairs);
      params_.shared.buffers == 1 ? ptx::tma_wait_for_sources<0>() : ptx::tma_wait_for_sources<1>();
      staging_.sync();
      stage(tile, piece, pairs);
      ptx::fence_async_proxy();
      staging_.sync();
      send(tile, piece);
      buffer_ = (buffer_ + 1) & (params_.shared.buffers - 1);
    }
  }

 private:
  using Strip = SharedTile<kStripRows, kPiece>;

  [[nodiscard]] TW_DEVICE Strip& strip(int index) const {
    return reinterpret_cast<Strip*>(staging_.strip(index))[buffer_];
  }

  /// The factor and the bias vary only from one of wgmma's rows to the next, and a thread has two.
  TW_DEVICE void round(const Tile& tile, int piece, const float* values,
                       std::uint32_t (&pairs)[kPieceValues / 2]) const {
    const GemmProblem& problem = params_.problem;
    float factors[2] = {problem.alpha, problem.alpha};
    float biases[2] = {};
    if (params_.reads_terms) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int line = (kStripRows * seat_.warp) + fragment_row(ptx::fresh_lane_index(), half);
        const int row = C.transposes() ? 0 : tile.row + min(seat_.row(piece) + line, tile.rows - 1);
        const int column =
            C.transposes() ? min(staging_.column(tile, piece) + line, problem.columns - 1) : 0;
        factors[half] *= final_scale(problem.a_scale, tile.batch, row) *
                         final_scale(problem.b_scale, tile.batch, column);
        if (problem.bias.data != nullptr) {
          biases[half] = load_float(problem.bias, problem.bias.offset(tile.batch, row, column));
        }
      }
    }
    const auto convert = [&](auto element) {
      TW_UNROLL for (int i = 0; i < kPieceValues / 2; ++i) {
        pairs[i] =
            pack<decltype(element)>(fmaf(values[2 * i], factors[i % 2], biases[i % 2]),
                                    fmaf(values[(2 * i) + 1], factors[i % 2], biases[i % 2]));
      }
    };
    problem.out.dtype == DType::kFloat16 ? convert(Half{}) : convert(BFloat16{});
  }

  TW_DEVICE void stage(const Tile& tile, int piece, const std::uint32_t* pairs) const {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int eighth = 0; eighth < 4; ++eighth) {
      if (seat_.strip_row(piece, eighth) >= tile.rows) break;
      if constexpr (C.transposes()) {
        const int offset =
            Strip::offset((lane & 7) + (lane >> 4 << 3), (16 * seat_.warp) + (lane & 8));
        ptx::store_matrices_transposed(strip(eighth).address() + offset, pairs + (4 * eighth));
      } else {
        ptx::store_matrices(Strip::shifted(strip(seat_.warp).fragment_address(0), 16 * eighth),
                            pairs + (4 * eighth));
      }
    }
  }

  /// TMA stops at the tensor's end, but not at a group's.
  TW_DEVICE void send(const Tile& tile, int piece) const {
    const GemmProblem& problem = params_.problem;
    const int lane = ptx::fresh_lane_index();
    const int row = staging_.row(tile, piece);
    const int rows = tile.row + tile.rows - row;
    const int column = staging_.column(tile, piece);
    if (problem.grouped && rows < kStripRows) {
      const int in_strip = lane % 8 * 8;
      TW_NO_UNROLL for (int r = lane / 8; r < rows && column + in_strip < problem.columns; r += 4) {
        Half* to = static_cast<Half*>(problem.out.data) +
                   problem.out.offset(0, row + r, column + in_strip);
        *reinterpret_cast<uint4*>(to) = strip(seat_.warp).chunk(r, in_strip);
      }
    } else if (rows > 0 && lane == 0) {
      ptx::tma_store(params_.out_map,
                     {.column = column, .second = row, .fourth = problem.grouped ? 0 : tile.batch},
                     strip(seat_.warp).address(), ptx::CachePolicy::kNormal);
    }
    __syncwarp();
    ptx::tma_commit_stores();
  }

  const Params& params_;
  Seat<C> seat_;
  Staging<C> staging_;
  int buffer_ = 0;
};

}  // namespace tilewright::cuda::hopper_gemm
