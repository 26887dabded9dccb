// The usual end of a gated GEMM: b's box is laid out so that each gate meets its up in registers.
//
// In a transposed tile it takes eight gates and eight ups in turn, which are a thread's two rows of
// wgmma's result. Only the rounded products go through shared memory, to be turned into rows. In an
// fp8 tile they are the two halves of a subtile's columns, and the products are rows already.
#pragma once

#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/staging.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class GateStore {
 public:
  TW_DEVICE GateStore(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile), staging_(params, warp_tile) {}

  TW_DEVICE void run(const Tile tile, Accumulators<C>& acc) const {
    C.transposes() ? turn_and_store(tile, acc) : store(tile, acc);
  }

 private:
  static constexpr int kValues = kSubtileValues / 2;
  static constexpr int kRowBytes = kSubtile;  ///< Half as many values, of two bytes.

  /// Neighbouring lanes trade a pair, so that each store fills a 32-byte sector of its row.
  TW_DEVICE void store(const Tile& tile, Accumulators<C>& acc) const {
    const Matrix& out = params_.problem.out;
    TW_NO_UNROLL for (int subtile = 0;
                      subtile < C.subtiles && warp_tile_.row(subtile) < uniform(tile.rows);
                      ++subtile) {
      std::uint32_t pairs[kValues / 2];
      gate_front(acc, pairs);
      const int lane = ptx::fresh_lane_index();
      const bool odd = lane % 2 == 1;
      const int column = (staging_.column(tile, subtile) / 2) + (lane % 2 * 8) + (lane % 4 / 2 * 4);
      TW_UNROLL for (int i = 0; i < kValues / 2; i += 2) {
        const int row = staging_.row(tile, subtile) + fragment_row(lane, i / 4);
        const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? pairs[i] : pairs[i + 1], 1);
        if (row >= tile.row + tile.rows || column >= params_.problem.out_columns()) continue;
        Half* to =
            static_cast<Half*>(out.data) + out.offset(tile.batch, row, 0) + column + (i % 4 * 8);
        *reinterpret_cast<uint2*>(to) = odd ? uint2{traded, pairs[i + 1]} : uint2{pairs[i], traded};
      }
    }
  }

  TW_DEVICE void turn_and_store(const Tile& tile, Accumulators<C>& acc) const {
    const Matrix& out = params_.problem.out;
    const int lane = ptx::fresh_lane_index();
    const int column = (staging_.column(tile, 0) / 2) + (lane % 4 * 8);
    const int rows = column < params_.problem.out_columns() ? tile.rows : 0;
    int row = (8 * warp_tile_.warp) + (lane / 4);
    const int first_staged = offset_of(row, lane % 4);
    Half* to = static_cast<Half*>(out.data) + out.offset(tile.batch, tile.row + row, 0) + column;

    TW_NO_UNROLL for (int first = 0; first < uniform(tile.rows); first += kSubtile) {
      std::uint32_t pairs[kValues / 2];
      gate_front(acc, pairs);
      staging_.sync();
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        ptx::store_matrices_transposed(
            ptx::shared_address(staging_.start()) + offset_of((32 * half) + lane, warp_tile_.warp),
            pairs + (4 * half));
      }
      staging_.sync();
      TW_UNROLL for (int half = 0; half < 2; ++half, row += 32, to += 32 * out.row) {
        const std::byte* staged = staging_.start() + first_staged + (32 * half * kRowBytes);
        if (row < rows) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(staged);
      }
    }
  }

  /// Chunks of 16 bytes are swizzled, against bank conflicts.
  static TW_DEVICE int offset_of(int row, int chunk) {
    return (row * kRowBytes) + (16 * (chunk ^ ((row >> 1) & 3)));
  }

  /// Takes the first subtile. A loop cannot index registers, so the others move up.
  TW_DEVICE void gate_front(Accumulators<C>& acc, std::uint32_t (&pairs)[kValues / 2]) const {
    float gates[kValues], ups[kValues];
    TW_UNROLL for (int i = 0; i < kValues; ++i) {
      gates[i] = C.transposes() ? acc.at(0, i) : acc.at(i / 8, i % 8);
      ups[i] = C.transposes() ? acc.at(1, i) : acc.at(i / 8, 8 + (i % 8));
    }
    TW_UNROLL for (int i = 0; i < (C.subtiles - 1) * kSubtileValues; ++i) {
      acc.values[i] = acc.values[i + kSubtileValues];
    }
    apply_gate(params_.problem, gates, ups);
    params_.problem.out.dtype == DType::kFloat16 ? round_pairs<Half>(gates, pairs)
                                                 : round_pairs<BFloat16>(gates, pairs);
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
