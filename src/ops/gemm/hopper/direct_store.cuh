// Stores a tile in any type, with any strides, or through a gate. It goes through shared memory in
// fp32, so that each thread then has neighbouring columns, and one short loop serves the whole
// tile.
#pragma once

#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/staging.cuh"
#include "ops/gemm/hopper/store_run.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class GeneralEpilogue {
 public:
  TW_DEVICE GeneralEpilogue(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), staging_(params, seat) {}

  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) const {
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces && seat_.row(piece) < tile.rows; ++piece) {
      staging_.sync();
      stage(tile, piece, sums);
      staging_.sync();
      // A loop cannot index registers, so the next piece moves to the front.
      TW_UNROLL for (int i = 0; i < (C.pieces - 1) * kPieceValues; ++i) {
        sums.values[i] = sums.values[i + kPieceValues];
      }
      finish(tile, piece);
    }
  }

  /// For rows that belong to no group.
  TW_DEVICE void clear(const Tile& tile) const {
    const int shift = params_.problem.gated() ? 1 : 0;
    const int column = (first_column(params_, tile) >> shift) + (kRun * lane_index());
    if (kRun * lane_index() >= params_.shape.columns >> shift) return;
    TW_NO_UNROLL for (int row = (4 * seat_.consumer) + seat_.warp; row < tile.rows;
                      row += 4 * params_.shape.consumers()) {
      const float zeros[kRun] = {};
      store(0, tile.row + row, column, zeros);
    }
  }

 private:
  /// Runs of eight columns change places from row to row, which spreads them over the banks.
  [[nodiscard]] TW_DEVICE float* staged(int strip, int row, int column) const {
    const int swizzle = (row + (row >> 2)) & 3;
    return reinterpret_cast<float*>(staging_.start()) + (((kStripRows * strip) + row) * kPiece) +
           (column ^ (8 * swizzle));
  }

  TW_DEVICE void stage(const Tile& tile, int piece, const Sums<C>& sums) const {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < kPieceValues / 2; ++i) {
      if (seat_.strip_row(piece, i / 4) >= tile.rows) break;
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int line = fragment_row(lane, half);
        *(C.transposes() ? staged(i / 4, fragment_column(lane, i % 4), (16 * seat_.warp) + line)
                         : staged(seat_.warp, line, fragment_column(lane, i))) = sums.at(half, i);
      }
    }
  }

  /// Eight lanes share a row, and each takes two runs: neighbours, or gates and their ups.
  TW_DEVICE void finish(const Tile& tile, int piece) const {
    const GemmProblem& problem = params_.problem;
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    const int lane = ptx::fresh_lane_index();
    const int in_piece = lane % 8 * (halves ? kRun : 2 * kRun);
    const int column = (staging_.column(tile, piece) >> (halves ? 1 : 0)) + in_piece;
    const int first_row = staging_.row(tile, piece);
    const int rows = min(tile.row + tile.rows - first_row, kStripRows);

    TW_NO_UNROLL for (int r = lane / 8; r < rows; r += 4) {
      alignas(16) float runs[2][kRun];
      TW_UNROLL for (int run = 0; run < 2; ++run) {
        const float* from = staged(seat_.warp, r, in_piece + (run * (halves ? kPiece / 2 : kRun)));
        *reinterpret_cast<float4*>(runs[run]) = *reinterpret_cast<const float4*>(from);
      }
      if (problem.gated()) {
        float gates[kRun], ups[kRun];
        TW_UNROLL for (int i = 0; i < kRun; ++i) {
          gates[i] = halves ? runs[0][i] : runs[i / 2][i % 2 * 2];
          ups[i] = halves ? runs[1][i] : runs[i / 2][(i % 2 * 2) + 1];
        }
        apply_gate(problem, gates, ups);
        store(tile.batch, first_row + r, halves ? column : column / 2, gates);
      } else {
        store(tile.batch, first_row + r, column, runs[0]);
        store(tile.batch, first_row + r, column + kRun, runs[1]);
      }
    }
  }

  TW_DEVICE void store(int batch, int row, int column, const float (&values)[kRun]) const {
    const GemmProblem& problem = params_.problem;
    store_run(problem.out, problem.out.offset(batch, row, column), problem.out_columns() - column,
              params_.out_is_aligned, values);
  }

  const Params& params_;
  Seat<C> seat_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
