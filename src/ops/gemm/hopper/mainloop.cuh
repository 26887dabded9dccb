// The mainloop for fp16, bf16 and int8. It computes the tile's transpose: wgmma's A is the
// consumer's 64 columns of b, and its B is all the tile's rows of a. Each k-block is issued before
// the last has ended.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Mainloop {
 public:
  TW_DEVICE Mainloop(const Params& params, WarpTile<C> warp_tile)
      : params_(params), stages_(params, warp_tile) {}

  /// Height and layout are part of wgmma's opcode, so each has a loop of its own.
  TW_DEVICE void run(const Tile& tile, Accumulators<C>& acc) {
    const int rows = uniform(tile.rows);
    const int k_blocks = uniform(tile.k_blocks);
    if constexpr (C.integer()) {
      std::uint32_t sums[C.subtiles * kSubtileValues];
      ptx::discard(sums);
      fit<false, false>(rows, k_blocks, sums);
      memcpy(acc.values, sums, sizeof(sums));
    } else {
      ptx::discard(acc.values);
      const bool b_is_mn_major = params_.sources[kB].mn_major;
      if (params_.sources[kA].mn_major) {
        b_is_mn_major ? fit<true, true>(rows, k_blocks, acc.values)
                      : fit<true, false>(rows, k_blocks, acc.values);
      } else {
        b_is_mn_major ? fit<false, true>(rows, k_blocks, acc.values)
                      : fit<false, false>(rows, k_blocks, acc.values);
      }
    }
  }

 private:
  using Sum = std::conditional_t<C.integer(), std::uint32_t, float>;

  /// A descriptor's upper word says how far apart eight rows lie, and the swizzle: 128 or 64 bytes.
  static TW_DEVICE std::uint64_t with_rows_of(int bytes, Descriptor operand) {
    const std::uint64_t upper = (8 * bytes >> 4) | (bytes == kPanelRowBytes ? 1U << 30 : 2U << 30);
    return (upper << 32) | static_cast<std::uint32_t>(operand.at(0));
  }

  /// Bisects for the least height that holds the rows, and runs that height's loop.
  template <bool MnMajorA, bool MnMajorB, int Above = 0, int UpTo = C.subtiles * kSubtile>
  TW_DEVICE void fit(int rows, int k_blocks, Sum* sums) {
    constexpr int kStep = MnMajorA ? kSubtile : kWarpRows;
    constexpr int kMiddle = (Above + UpTo) / 2 / kStep * kStep;
    if constexpr (UpTo - Above == kStep) {
      loop<UpTo, MnMajorA, MnMajorB>(k_blocks, sums);
    } else if (rows > kMiddle) {
      fit<MnMajorA, MnMajorB, kMiddle, UpTo>(rows, k_blocks, sums);
    } else {
      fit<MnMajorA, MnMajorB, Above, kMiddle>(rows, k_blocks, sums);
    }
  }

  template <int Rows, bool MnMajorA, bool MnMajorB>
  TW_DEVICE void loop(int k_blocks, Sum* sums) {
    // Bytes to the next wgmma's part of K: along a row of the stage, or if MN-major down 16 rows.
    constexpr int kStepOfA = MnMajorA ? 16 * kPanelRowBytes : 32;
    const int b_row_bytes = params_.sources[kB].row_bytes;
    // One wgmma covers at most 256 rows, so a tall tile takes two. All of a kernel's loops must
    // divide the accumulators at the same place, or ptxas serialises the wgmmas.
    constexpr int kSeam = C.tall() && Rows > 128 ? 128 : 0;
    int previous = 0;
    int k_block = 0;
    TW_NO_UNROLL do {
      const Descriptor a = stages_.a();
      const Descriptor b = stages_.b();
      stages_.wait_until_full();
      ptx::wgmma_fence();
      TW_UNROLL for (int step = 0; step < 4; ++step) {
        const auto issue = [&]<int From, int To>() {
          using Wgmma = ptx::Wgmma<To - From>;
          const auto left =
              MnMajorB ? with_rows_of(b_row_bytes, b.nth(step, 16 * b_row_bytes)) : b.at(step * 32);
          const auto right = a.at((From * kPanelRowBytes) + (step * kStepOfA));
          const bool adds = step > 0 || k_block > 0;
          if constexpr (C.integer()) {
            Wgmma::issue_int8(sums + (From / 2), left, right, adds);
          } else {
            Wgmma::template issue<C.input == Input::kFloat16, MnMajorA, MnMajorB>(
                sums + (From / 2), left, right, adds);
          }
        };
        if constexpr (kSeam > 0) issue.template operator()<0, kSeam>();
        issue.template operator()<kSeam, Rows>();
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      stages_.release(previous, k_block > 0);
      previous = stages_.slot();
      stages_.advance();
    }
    while (++k_block < k_blocks);
    ptx::wgmma_wait<0>();
    ptx::pin(reinterpret_cast<Sum(&)[Rows / 2]>(*sums));
    stages_.release(previous);
  }

  const Params& params_;
  ConsumerStages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
