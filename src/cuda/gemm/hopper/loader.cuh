// The one thread that keeps the stages full. A small tile's block lasts only some 300 cycles, so
// all that can be is worked out once for a tile.
#pragma once

#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"

namespace tilewright::cuda::hopper_gemm {

/// The boxes of one operand that this block copies, at one block of K after another.
template <Config C>
class Boxes {
 public:
  /// They start at lines `first`, `first + step` and so on of the tile, which has `lines`.
  TW_DEVICE Boxes(const Source& source, const Tile& tile, int line, int first, int step, int lines)
      : source_(source),
        batch_(source.batched ? tile.batch : 0),
        line_(line),
        depth_(tile.first_block * C.block_depth()),
        first_(first),
        step_(step),
        lines_(lines) {}

  /// Calls visit(bytes into the operand's tile, corner) on each, and moves on.
  template <class Visit>
  TW_DEVICE void take(Visit visit) {
    TW_NO_UNROLL for (int offset = first_; offset < lines_; offset += step_) {
      const int line = (line_ + offset) >> source_.line_shift;
      visit(offset * kPanelRowBytes, ptx::Corner{.column = source_.transposed ? line : depth_,
                                                 .second = source_.transposed ? depth_ : line,
                                                 .fourth = batch_});
    }
    depth_ += C.block_depth();
  }

 private:
  const Source& source_;
  int batch_, line_, depth_, first_, step_, lines_;
};

template <Config C>
class Loader {
 public:
  explicit TW_DEVICE Loader(const Params& params) : params_(params), stages_(params) {}

  TW_DEVICE void run() {
    if (params_.early_blocks > 0) prefetch_start(barriers().wait_for_tile(0));
    ptx::wait_for_predecessor();
    for (unsigned n = 0;; ++n) {
      const Tile tile = barriers().wait_for_tile(n);
      if (tile.rows == 0) break;
      barriers().wanted.arrive(tile.blocks < C.notice());
      if (tile.blocks > 0) params_.shape.cluster == 1 ? load<1>(tile) : load<2>(tile);
      barriers().release_tile(n, true);
    }
    // Only now, so that the successor's prefetches fill the gap between the two kernels.
    ptx::admit_successor();
    stages_.wait_for_readers();
  }

 private:
  [[nodiscard]] TW_DEVICE Boxes<C> boxes_of_b(const Tile& tile) const {
    return {params_.b,
            tile,
            first_column(params_, tile),
            0,
            params_.b.box_lines,
            params_.shape.columns};
  }

  /// Memory would otherwise stand idle from the last load of one kernel to the first of the next.
  TW_DEVICE void prefetch_start(const Tile tile) const {
    Boxes<C> b = boxes_of_b(tile);
    TW_NO_UNROLL for (int block = 0; block < min(tile.blocks, params_.early_blocks); ++block) {
      b.take([&](int, ptx::Corner box) { ptx::tma_prefetch(params_.b.map, box); });
    }
  }

  /// The blocks of a cluster take the boxes of a in turn, and each copy reaches both.
  template <int Cluster>
  TW_DEVICE void load(const Tile& tile) {
    const int box = params_.a.box_lines;
    Boxes<C> a(params_.a, tile, tile.row, Cluster == 1 ? 0 : block_rank(params_) * box,
               Cluster * box, tile.rows);
    Boxes<C> b = boxes_of_b(tile);
    const int bytes = (round_up(tile.rows, box) + params_.shape.columns) * kPanelRowBytes;
    const auto b_policy =
        params_.reads_b_once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal;

    TW_NO_UNROLL for (int left = tile.blocks; left > 0; --left) {
      stages_.wait_until_free();
      ptx::Mbarrier& full = stages_.full();
      full.arrive_expecting(bytes);
      b.take([&](int offset, ptx::Corner corner) {
        ptx::tma_load(stages_.b() + offset, params_.b.map, corner, full, b_policy);
      });
      a.take([&](int offset, ptx::Corner corner) {
        if constexpr (Cluster == 1) {
          ptx::tma_load(stages_.a() + offset, params_.a.map, corner, full,
                        ptx::CachePolicy::kNormal);
        } else {
          ptx::tma_multicast<Cluster>(stages_.a() + offset, params_.a.map, corner, full);
        }
      });
      stages_.advance();
      barriers().wanted.arrive(left == C.notice());
    }
  }

  const Params& params_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
