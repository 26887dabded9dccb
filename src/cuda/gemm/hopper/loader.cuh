// The one thread that keeps the stages full.
#pragma once

#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Loader {
 public:
  explicit TW_DEVICE Loader(const Params& params) : params_(params), stages_(params) {}

  TW_DEVICE void run() {
    Barriers& shared = barriers();
    if (params_.early_blocks > 0) prefetch_start(shared.wait_for_tile(0));
    ptx::wait_for_predecessor();
    for (unsigned n = 0;; ++n) {
      const Tile tile = shared.wait_for_tile(n);
      if (tile.rows == 0) break;
      mark(params_, 3, n == 0);
      load(tile);
      shared.release_tile(n);
    }
    // Only now, so that the successor's prefetches fill the gap between the two kernels.
    ptx::admit_successor();
    mark(params_, 6, true);
    stages_.wait_for_readers();
  }

 private:
  static constexpr int kNotice = 3;  ///< Blocks left to load when the next tile is asked for.

  static TW_DEVICE ptx::Corner corner(const Source& source, const Tile& tile, int line, int block) {
    const int depth = (tile.first_block + block) * C.block_depth();
    return {.column = source.transposed ? line : depth,
            .second = source.transposed ? depth : line,
            .fourth = source.batched ? tile.batch : 0};
  }

  /// Calls visit(bytes into a's tile, corner) on the boxes that this block loads for its cluster.
  template <class Visit>
  TW_DEVICE void for_each_box_of_a(const Tile& tile, int block, Visit visit) const {
    const int box = params_.a.box_lines;
    TW_NO_UNROLL for (int row = block_rank(params_) * box; row < tile.rows;
                      row += params_.shape.cluster * box) {
      visit(row * kPanelRowBytes, corner(params_.a, tile, tile.row + row, block));
    }
  }

  /// If gates and ups lie in two halves of b, a box takes 32 columns from each.
  template <class Visit>
  TW_DEVICE void for_each_box_of_b(const Tile& tile, int block, Visit visit) const {
    const int shift = params_.problem.gate.layout == Gate::Layout::kHalves ? 1 : 0;
    TW_NO_UNROLL for (int column = 0; column < params_.shape.columns; column += kPiece) {
      const int line = (first_column(params_, tile) + column) >> shift;
      visit(column * kPanelRowBytes, corner(params_.b, tile, line, block));
    }
  }

  /// Memory would otherwise stand idle from the last load of one kernel to the first of the next.
  TW_DEVICE void prefetch_start(const Tile tile) const {
    TW_NO_UNROLL for (int block = 0; block < min(tile.blocks, params_.early_blocks); ++block) {
      for_each_box_of_b(tile, block,
                        [&](int, ptx::Corner box) { ptx::tma_prefetch(params_.b.map, box); });
    }
  }

  TW_DEVICE void load(const Tile& tile) {
    const int lines = round_up(tile.rows, params_.a.box_lines) + params_.shape.columns;
    const auto b_policy =
        params_.reads_b_once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal;
    ptx::Mbarrier& wanted = barriers().wanted;
    wanted.arrive(tile.blocks <= kNotice);
    TW_NO_UNROLL for (int block = 0; block < tile.blocks; ++block) {
      stages_.wait_until_free();
      ptx::Mbarrier& full = stages_.full();
      full.arrive_expecting(lines * kPanelRowBytes);
      for_each_box_of_b(tile, block, [&](int offset, ptx::Corner box) {
        ptx::tma_load(stages_.b() + offset, params_.b.map, box, full, b_policy);
      });
      for_each_box_of_a(tile, block, [&](int offset, ptx::Corner box) {
        if (params_.shape.cluster > 1) {
          ptx::tma_multicast<2>(stages_.a() + offset, params_.a.map, box, full);
        } else {
          ptx::tma_load(stages_.a() + offset, params_.a.map, box, full, ptx::CachePolicy::kNormal);
        }
      });
      stages_.advance();
      wanted.arrive(tile.blocks - block == kNotice + 1);
    }
  }

  const Params& params_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
