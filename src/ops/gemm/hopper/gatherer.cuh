// a's loader, where an index names its rows. TMA cannot gather, so whole warps copy by cp.async,
// eight lanes to a row. An expert layer's tokens then come from L2, and no sorted copy exists.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/stages.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Gatherer {
 public:
  /// Its warps take the runs of rows in turn.
  TW_DEVICE Gatherer(const Params& params, int turn)
      : params_(params), stages_(params), first_(kGatheredRows * turn) {}

  TW_DEVICE void run() {
    wait_for_barriers(params_);
    ptx::pdl_wait();
    for (unsigned n = 0;; ++n) {
      const Tile& tile = barriers().wait_for_tile(n);
      const int rows = uniform(tile.rows);
      if (rows == 0) break;
      load(tile.row, rows, uniform(tile.k_blocks));
      __syncwarp();
      barriers().release_tile(params_, n, lane_index() == 0);
    }
    stages_.wait_for_readers();
  }

 private:
  static constexpr int kPitch = kGatheredRows * C.gatherers();  ///< Between a warp's runs.
  static constexpr int kRuns = 2;
  static constexpr int kCopies = kGatheredRows / 4;  ///< Of each lane, for a run.

  TW_DEVICE void load(int first_row, int rows, int k_blocks) {
    if (k_blocks == 0) return;
    const GemmProblem& problem = params_.problem;
    const int lane = lane_index();
    unsigned own_rows[kRuns];  // Eight lanes look up the eight rows of a run that they copy.
    TW_UNROLL for (int run = 0; run < kRuns; ++run) {
      const int row = first_ + (kPitch * run) + (4 * (lane % 8)) + (lane / 8);
      own_rows[run] = problem.a_rows[first_row + min(row, rows - 1)];
    }
    const auto row_bytes = static_cast<unsigned>(problem.a.row) * C.element_bytes();
    const int place = SharedTile<8, kPanelColumns>::offset(first_ + (lane / 8), lane % 8 * 8);
    const auto* from = static_cast<const std::byte*>(problem.a.data) + (lane % 8 * 16);
    int left = (problem.k * C.element_bytes()) - (lane % 8 * 16);

    TW_NO_UNROLL for (; k_blocks > 0; --k_blocks, from += kPanelRowBytes, left -= kPanelRowBytes) {
      const std::uint32_t to = stages_.address() + place;
      stages_.wait_until_empty();
      TW_UNROLL for (int run = 0; run < kRuns; ++run) {
        if (first_ + (kPitch * run) >= rows) break;
        // A copy holds on to its address for many cycles, so each has registers of its own.
        const std::byte* sources[kCopies];
        TW_UNROLL for (int i = 0; i < kCopies; ++i) {
          sources[i] =
              from + (std::uint64_t{__shfl_sync(kAllLanes, own_rows[run], i, 8)} * row_bytes);
        }
        __syncwarp();
        TW_UNROLL for (int i = 0; i < kCopies; ++i) {
          ptx::copy_async<16>((to ^ (i % 2 * 64)) + (((kPitch * run) + (4 * i)) * kPanelRowBytes),
                              sources[i], left > 0);
        }
      }
      stages_.full().arrive_after_copies();
      stages_.advance();
    }
  }

  const Params& params_;
  Stages stages_;
  int first_;
};

}  // namespace tilewright::cuda::hopper_gemm
