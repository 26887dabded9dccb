// Two threads keep the stages full, one with a and one with b. A small tile's block lasts only some
// 250 cycles, and a lone thread needs five for an instruction. So all that can be is worked out
// once for a tile, and for the first tile while the previous kernel still runs.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/gemm/hopper/scheduler.cuh"
#include "ops/gemm/hopper/stages.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Loader {
 public:
  TW_DEVICE Loader(const Params& params, Side side)
      : params_(params), of_a_(side == kA), source_(params.sources[side]), stages_(params) {}

  /// For a whole warp.
  TW_DEVICE void run() {
    ptx::prefetch_tensor_map(source_.map);
    if (source_.last_lines > 0) ptx::prefetch_tensor_map(source_.last_map);
    bool known = params_.order.in_first_band(worker_index(params_));
    Tile tile = params_.order.of_first_band(params_.tiling, worker_index(params_));
    wait_for_barriers(params_);
    if (!known && source_.early_blocks > 0) [[unlikely]] {
      tile = guess_first_tile(params_);
    }
    if (!ptx::elect()) return;
    if (source_.early_blocks > 0) prefetch(tile);

    for (unsigned n = 0;; ++n, known = false) {
      if (!known) tile = barriers().wait_for_tile(n);
      if (tile.rows == 0) break;
      barriers().wanted.arrive(!of_a_ && tile.blocks < C.notice());
      if (tile.blocks > 0) load(tile, n == 0 ? params_.opening_blocks : tile.blocks);
      barriers().release_tile(params_, n, true);
    }
    // Only now, so that the successor's prefetches fill the gap between the two kernels.
    ptx::pdl_launch_dependents();
    stages_.wait_for_readers();
  }

 private:
  /// This block's boxes of a tile, at one block of K after another.
  struct Walk : Boxes {
    const Source& source;
    int batch, line, depth;

    [[nodiscard]] TW_DEVICE const CUtensorMap& map() const {
      return is_short ? source.last_map : source.map;
    }

    /// Calls visit(bytes into the operand's tile, corner) on each, and moves on. A `Plain` walk has
    /// just one box, with K contiguous.
    template <bool Plain, class Visit>
    TW_DEVICE void take(Visit visit) {
      const bool transposed = !Plain && source.transposed;
      TW_NO_UNROLL for (int offset = first; Plain || offset < lines; offset += step) {
        const int at = (line + offset) >> source.line_shift;
        visit(offset * kPanelRowBytes, ptx::Corner{.column = transposed ? at : depth,
                                                   .second = transposed ? depth : at,
                                                   .fourth = batch});
        if constexpr (Plain) break;
      }
      depth += C.block_depth();
    }
  };

  /// Each copy of a reaches both blocks of a cluster.
  [[nodiscard]] TW_DEVICE int sharers() const { return of_a_ ? params_.shape.cluster : 1; }

  [[nodiscard]] TW_DEVICE Walk walk_of(const Tile& tile) const {
    const int line = of_a_ ? tile.row : first_column(params_, tile);
    const int lines = of_a_ ? tile.rows : params_.shape.columns;
    return {source_.of(line, lines, of_a_ ? cta_rank(params_) : 0, sharers()), source_,
            source_.batched ? tile.batch : 0, line, tile.first_block * C.block_depth()};
  }

  /// Memory would otherwise stand idle from the last load of one kernel to the first of the next.
  TW_DEVICE void prefetch(const Tile& tile) const {
    Walk walk = walk_of(tile);
    TW_NO_UNROLL for (int block = 0; block < min(tile.blocks, source_.early_blocks); ++block) {
      walk.template take<false>([&](int, ptx::Corner box) { ptx::tma_prefetch(walk.map(), box); });
    }
  }

  TW_DEVICE void load(const Tile& tile, int opening_blocks) {
    const Walk walk = walk_of(tile);
    if (walk.just_one() && !source_.transposed) [[likely]] {
      load</*Plain=*/true>(walk, tile.blocks, opening_blocks);
    } else {
      load</*Plain=*/false>(walk, tile.blocks, opening_blocks);
    }
  }

  template <bool Plain>
  TW_DEVICE void load(Walk walk, int blocks, int opening_blocks) {
    const auto policy = source_.once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal;
    const int start = of_a_ ? 0 : params_.shared.a_bytes;
    const int notice = of_a_ ? -1 : blocks - C.notice();
    ptx::pdl_wait();

    int block = 0;
    TW_NO_UNROLL do {
      if (block == opening_blocks) [[unlikely]] {
        stages_.wait_for_first();
      }
      stages_.wait_until_empty();
      ptx::Mbarrier& full = stages_.full();
      full.arrive_expecting(walk.lines * kPanelRowBytes);
      walk.template take<Plain>([&](int offset, ptx::Corner corner) {
        const std::uint32_t to = stages_.address() + start + offset;
        sharers() == 1 ? ptx::tma_load(to, walk.map(), corner, full, policy)
                       : ptx::tma_multicast<2>(to, walk.map(), corner, full);
      });
      stages_.advance();
      barriers().wanted.arrive(block == notice);
    }
    while (++block < blocks);
  }

  const Params& params_;
  bool of_a_;
  const Source& source_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
