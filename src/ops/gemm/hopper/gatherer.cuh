// a's loader, where an index names its rows. An expert layer's tokens then come from L2, and no
// sorted copy exists.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/row_gather.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/stages.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Gatherer {
 public:
  /// Its warps take the runs of rows in turn.
  TW_DEVICE Gatherer(const Params& params, int turn)
      : params_(params), stages_(params), turn_(turn) {}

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
  TW_DEVICE void load(int first_row, int rows, int k_blocks) {
    if (k_blocks == 0) return;
    const GemmProblem& problem = params_.problem;
    using Gather = RowGather<C.gatherers(), /*Runs=*/2>;
    static_assert(Gather::kRunRows == kGatheredRows);
    Gather gather({.data = problem.a.data,
                   .pitch = static_cast<unsigned>(problem.a.row) * C.element_bytes(),
                   .length = problem.k * C.element_bytes()},
                  turn_, rows, [&](int row) { return problem.a_rows[first_row + row]; });
    TW_NO_UNROLL for (; k_blocks > 0; --k_blocks) {
      stages_.wait_until_empty();
      gather.copy_next(stages_.address());
      stages_.full().arrive_after_copies();
      stages_.advance();
    }
  }

  const Params& params_;
  Stages stages_;
  int turn_;
};

}  // namespace tilewright::cuda::hopper_gemm
