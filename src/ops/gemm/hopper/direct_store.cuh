// Stores a tile without TMA: in any type, with any strides, or through a gate. It goes through
// shared memory in fp32, so that each thread then has neighbouring columns, and one short loop
// serves the whole tile.
#pragma once

#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/staging.cuh"
#include "ops/gemm/hopper/store_run.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class DirectStore {
 public:
  TW_DEVICE DirectStore(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile), staging_(params, warp_tile) {}

  TW_DEVICE void run(const Tile& tile, Accumulators<C>& acc) const {
    TW_NO_UNROLL for (int subtile = 0; subtile < C.subtiles && warp_tile_.row(subtile) < tile.rows;
                      ++subtile) {
      staging_.sync();
      stage(tile, subtile, acc);
      staging_.sync();
      // A loop cannot index registers, so the next subtile moves to the front.
      TW_UNROLL for (int i = 0; i < (C.subtiles - 1) * kSubtileValues; ++i) {
        acc.values[i] = acc.values[i + kSubtileValues];
      }
      finish(tile, subtile);
    }
  }

  /// Writes zeros, for rows that belong to no group.
  TW_DEVICE void clear(const Tile& tile) const {
    const int shift = params_.problem.gated() ? 1 : 0;
    TW_UNROLL for (int half = 0; half < (C.wide ? 2 : 1); ++half) {
      const int place = kRun * ((32 * half) + lane_index());
      if (place >= params_.shape.columns >> shift) return;
      TW_NO_UNROLL for (int row = (4 * warp_tile_.consumer) + warp_tile_.warp; row < tile.rows;
                        row += 4 * params_.shape.consumers()) {
        const float zeros[kRun] = {};
        store(0, tile.row + row, (first_column(params_, tile) >> shift) + place, zeros);
      }
    }
  }

 private:
  /// A place in the staging area. Runs of eight columns are swizzled, against bank conflicts.
  [[nodiscard]] TW_DEVICE float* staged(int warp, int row, int column) const {
    const int swizzle = (row + (row >> 2)) & 3;
    return reinterpret_cast<float*>(staging_.start()) + (((kWarpRows * warp) + row) * kSubtile) +
           (column ^ (8 * swizzle));
  }

  TW_DEVICE void stage(const Tile& tile, int subtile, const Accumulators<C>& acc) const {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < kSubtileValues / 2; ++i) {
      if (warp_tile_.warp_row(subtile, i / 4) >= tile.rows) break;
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = fragment_row(lane, half);
        *(C.transposes() ? staged(i / 4, fragment_column(lane, i % 4), (16 * warp_tile_.warp) + row)
                         : staged(warp_tile_.warp, row, fragment_column(lane, i))) =
            acc.at(half, i);
      }
    }
  }

  /// Eight lanes share a row, and each takes a run from either half of it, so that their stores
  /// fill whole sectors. Only interleaved gates need two neighbouring runs.
  TW_DEVICE void finish(const Tile& tile, int subtile) const {
    const GemmProblem& problem = params_.problem;
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    const int lane = ptx::fresh_lane_index();
    const bool interleaved = problem.gate.layout == Gate::Layout::kInterleaved;
    const int in_subtile = lane % 8 * (interleaved ? 2 * kRun : kRun);
    const int apart = interleaved ? kRun : kSubtile / 2;
    const int column = (staging_.column(tile, subtile) >> (halves ? 1 : 0)) + in_subtile;
    const int first_row = staging_.row(tile, subtile);
    const int rows = min(tile.row + tile.rows - first_row, kWarpRows);

    TW_NO_UNROLL for (int r = lane / 8; r < rows; r += 4) {
      alignas(16) float runs[2][kRun];
      TW_UNROLL for (int run = 0; run < 2; ++run) {
        const float* from = staged(warp_tile_.warp, r, in_subtile + (run * apart));
        *reinterpret_cast<float4*>(runs[run]) = *reinterpret_cast<const float4*>(from);
      }
      if (C.integer() && has_exact_terms(problem)) {
        TW_UNROLL for (int i = 0; i < 2 * kRun; ++i) {
          finish_exactly(runs[i / kRun][i % kRun], tile.batch, first_row + r,
                         column + (i / kRun * apart) + (i % kRun));
        }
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
        store(tile.batch, first_row + r, column + apart, runs[1]);
      }
    }
  }

  /// The staged values are then the bits of int32 sums, which no epilogue has touched.
  [[nodiscard]] TW_DEVICE bool is_exact() const {
    return C.integer() && params_.problem.is_exact();
  }

  TW_DEVICE void finish_exactly(float& bits, int batch, int row, int column) const {
    const GemmProblem& problem = params_.problem;
    const auto term = [&](const Matrix& of) {
      if (of.data == nullptr || column >= problem.columns) return 0U;
      return static_cast<const std::uint32_t*>(of.data)[of.offset(batch, row, column)];
    };
    const auto sum = static_cast<int>(__float_as_uint(bits) + term(problem.bias) + term(problem.c));
    bits = __int_as_float(problem.activation == Activation::kRelu ? max(sum, 0) : sum);
  }

  TW_DEVICE void store(int batch, int row, int column, const float (&values)[kRun]) const {
    const Matrix& out = params_.problem.out;
    const std::int64_t offset = out.offset(batch, row, column);
    const int count = params_.problem.out_columns() - column;
    is_exact() ? store_bits(out, offset, count, params_.out_is_aligned, values)
               : store_run(out, offset, count, params_.out_is_aligned, values);
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
