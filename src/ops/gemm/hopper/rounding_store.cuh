// The end of a wide tile under a gate. Four lanes hold a row's 128 gates and ups, and so one scale
// block of the output: they find its scale with two shuffles, and only e4m3 goes to memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cuda/tile/float8.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/staging.cuh"
#include "ops/quantize/block_scale.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class RoundingStore {
 public:
  TW_DEVICE RoundingStore(const Params& params, WarpTile<C> warp_tile)
      : problem_(params.problem), warp_tile_(warp_tile), staging_(params, warp_tile) {}

  TW_DEVICE void run(const Tile& tile, Accumulators<C>& acc) const {
    const int first_row = uniform(staging_.row(tile, 0));
    const int rows = uniform(tile.row + tile.rows) - first_row;
    const int column = uniform(staging_.column(tile, 0)) / 2;
    if (rows <= 0 || column >= problem_.out_columns()) return;
    const int lane = ptx::fresh_lane_index();

    // A loop cannot index registers, so the thread's second row takes the place of its first.
    TW_NO_UNROLL for (int row = lane / 4, half = 0; half < 2; ++half, row += 8) {
      float values[kValues], ups[kValues];
      TW_UNROLL for (int i = 0; i < kValues; ++i) {
        values[i] = std::exchange(acc.at(0, i), acc.at(1, i));
        ups[i] = std::exchange(acc.at(0, kValues + i), acc.at(1, kValues + i));
      }
      apply_gate(problem_, values, ups);
      const float scale = divide_by_scale(values);
      if (row < rows && lane % 4 == 0) {
        block_scale_at(problem_.rounding.scale, 0, first_row + row, column, kScaleBlock) = scale;
      }
      TW_UNROLL for (int i = 0; i < kValues; i += 2) {
        *reinterpret_cast<std::uint16_t*>(staged(row, fragment_column(lane, i))) =
            pack_float8(values[i], values[i + 1], DType::kFloat8E4M3);
      }
    }
    __syncwarp();
    TW_UNROLL for (int row = lane / 8, i = 0; i < kWarpRows / 4; ++i, row += 4) {
      std::byte* to = static_cast<std::byte*>(problem_.out.data) +
                      problem_.out.offset(0, first_row + row, 0) + column + (lane % 8 * 16);
      if (row < rows) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(staged(row, lane % 8 * 16));
      }
    }
  }

 private:
  static constexpr int kValues = kScaleBlock / 4;  ///< Of a row, in a thread.

  /// Values first take the type that they would have had in memory. Returns the scale.
  TW_DEVICE float divide_by_scale(float (&values)[kValues]) const {
    if (problem_.rounding.from == DType::kBFloat16) {
      TW_UNROLL for (float& value : values) value = __uint_as_float(pack<BFloat16>(0.0F, value));
    } else if (problem_.rounding.from == DType::kFloat16) {
      TW_UNROLL for (float& value : values) value = __half2float(__float2half_rn(value));
    }
    float largest = largest_finite(values);
    TW_UNROLL for (int apart = 1; apart < 4; apart *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, apart));
    }
    const float scale = scale_for(largest, DType::kFloat8E4M3);
    divide(values, scale);
    return scale;
  }

  /// Vectors of 16 bytes are swizzled, against bank conflicts.
  [[nodiscard]] TW_DEVICE std::byte* staged(int row, int column) const {
    return staging_.start() + (((kWarpRows * warp_tile_.warp) + row) * kScaleBlock) +
           (column ^ (16 * (row % 8)));
  }

  const GemmProblem& problem_;
  WarpTile<C> warp_tile_;
  Staging<C> staging_;
};

}  // namespace tilewright::cuda::hopper_gemm
