// The end of a tile for every other option, type and stride. Sums go through shared memory in fp32,
// so that each thread then has neighbouring columns, and one short loop serves the whole tile.
#pragma once

#include "cuda/gemm/activation.cuh"
#include "cuda/gemm/hopper/runs.cuh"
#include "cuda/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class GeneralEpilogue {
 public:
  TW_DEVICE GeneralEpilogue(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), staging_(params, seat) {}

  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) const {
    TW_NO_UNROLL for (int piece = 0; piece < C.pieces() && seat_.row(piece) < tile.rows; ++piece) {
      staging_.sync();
      stage(tile, piece, sums);
      staging_.sync();
      // A loop cannot index registers, so the next piece moves to the front.
      TW_UNROLL for (int i = 0; i < (C.pieces() - 1) * kPieceValues; ++i) {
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
    const int first = (staging_.column(tile, piece) >> (halves ? 1 : 0)) + in_piece;
    const int columns[2] = {first, halves ? problem.up_column(first) : first + kRun};
    const int first_row = staging_.row(tile, piece);
    const int rows = min(tile.row + tile.rows - first_row, kStripRows);

    float factors[2][kRun], biases[2][kRun] = {};
    TW_UNROLL for (int run = 0; run < 2; ++run) {
      TW_UNROLL for (int i = 0; i < kRun; ++i) {
        const int column = min(columns[run] + i, problem.columns - 1);
        factors[run][i] = problem.alpha * final_scale(problem.b_scale, tile.batch, column);
      }
      if (problem.bias.row == 0) load(problem.bias, tile.batch, 0, columns[run], biases[run]);
    }

    TW_NO_UNROLL for (int r = lane / 8; r < rows; r += 4) {
      const int row = first_row + r;
      const float row_scale = final_scale(problem.a_scale, tile.batch, row);
      float values[2][kRun];
      TW_UNROLL for (int run = 0; run < 2; ++run) {
        if (problem.bias.row != 0) load(problem.bias, tile.batch, row, 0, biases[run]);
        float c[kRun] = {};
        load(problem.c, tile.batch, row, columns[run], c);
        const float4 loaded = *reinterpret_cast<const float4*>(
            staged(seat_.warp, r, in_piece + (run * (halves ? kPiece / 2 : kRun))));
        const float sums[kRun] = {loaded.x, loaded.y, loaded.z, loaded.w};
        TW_UNROLL for (int i = 0; i < kRun; ++i) {
          values[run][i] =
              fmaf(sums[i], factors[run][i] * row_scale, biases[run][i]) + (problem.beta * c[i]);
        }
      }
      activate_and_store(tile.batch, row, first, values);
    }
  }

  TW_DEVICE void activate_and_store(int batch, int row, int column,
                                    float (&values)[2][kRun]) const {
    const GemmProblem& problem = params_.problem;
    if (!problem.gated()) {
      activate(problem, reinterpret_cast<float (&)[2 * kRun]>(values));
      store(batch, row, column, values[0]);
      store(batch, row, column + kRun, values[1]);
      return;
    }
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    float gates[kRun], ups[kRun];
    TW_UNROLL for (int i = 0; i < kRun; ++i) {
      gates[i] = halves ? values[0][i] : values[i / 2][i % 2 * 2];
      ups[i] = halves ? values[1][i] : values[i / 2][(i % 2 * 2) + 1];
    }
    apply_gate(problem, gates, ups);
    store(batch, row, halves ? column : column / 2, gates);
  }

  TW_DEVICE void load(const Matrix& from, int batch, int row, int column,
                      float (&values)[kRun]) const {
    if (from.data == nullptr) return;
    load_run(from, from.offset(batch, row, column), params_.problem.columns - column, values);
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
