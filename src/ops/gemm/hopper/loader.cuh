// The producers: two threads keep the stages full by TMA, one with a and one with b. A small tile's
// k-block lasts only some 250 cycles, and a lone thread needs five for an instruction. So they work
// out all they can once for a tile, and for the first tile while the previous kernel still runs.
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

  /// A whole warp calls this, and one elected lane goes on to load.
  TW_DEVICE void run() {
    ptx::prefetch_tensor_map(source_.map);
    if (source_.last_mn > 0) ptx::prefetch_tensor_map(source_.last_map);
    bool known = params_.order.in_first_raster(worker_index(params_));
    Tile tile = params_.order.of_first_raster(params_.tiling, worker_index(params_));
    wait_for_barriers(params_);
    if (!known && source_.early_k_blocks > 0) [[unlikely]] {
      tile = guess_first_tile(params_);
    }
    if (!ptx::elect()) return;
    if (source_.early_k_blocks > 0) prefetch(tile);

    for (unsigned n = 0;; ++n, known = false) {
      if (!known) tile = barriers().wait_for_tile(n);
      if (tile.rows == 0) break;
      barriers().tile_wanted.arrive(asks() && tile.k_blocks < C.lookahead());
      if (tile.k_blocks > 0) load(tile, n == 0 ? params_.opening_k_blocks : tile.k_blocks);
      barriers().release_tile(params_, n, true);
    }
    // Only now, so that the next kernel's prefetches fill the gap between the two.
    ptx::pdl_launch_dependents();
    stages_.wait_for_readers();
  }

 private:
  /// This CTA's boxes of a tile, at one k-block after another.
  struct Walk : Boxes {
    const Source& source;
    int batch, mn, k;
    int narrow_bytes;  ///< Of a row in a stage, with narrow weights. k then counts bytes for b.
    int narrow_step;

    [[nodiscard]] TW_DEVICE int row_bytes() const {
      return C.narrow_weights ? narrow_bytes : kPanelRowBytes;
    }

    [[nodiscard]] TW_DEVICE const CUtensorMap& map() const {
      return is_short ? source.last_map : source.map;
    }

    /// Calls visit(bytes into the operand's tile, corner) on each box, and moves to the next
    /// k-block. `OneBox` promises a single box, which is K-major.
    template <bool OneBox, class Visit>
    TW_DEVICE void take(Visit visit) {
      const bool mn_major = !OneBox && source.mn_major;
      TW_NO_UNROLL for (int offset = first; OneBox || offset < extent; offset += step) {
        const int at = (mn + offset) >> source.mn_shift;
        visit(
            offset * row_bytes(),
            ptx::Corner{.column = mn_major ? at : k, .second = mn_major ? k : at, .fourth = batch});
        if constexpr (OneBox) break;
      }
      k += C.narrow_weights ? narrow_step : C.block_k();
    }
  };

  /// Whether this loader asks the scheduler for tiles. Only that of groups listens. PTX wants every
  /// phase of a barrier waited for, which an H100 is known not to need.
  [[nodiscard]] TW_DEVICE bool asks() const {
    return !of_a_ && (!C.tcgen05 || (params_.problem.grouped && cta_rank(params_) == 0));
  }

  /// Each box of a is multicast to both CTAs of a cluster.
  [[nodiscard]] TW_DEVICE int sharers() const { return of_a_ ? params_.shape.cluster : 1; }

  [[nodiscard]] TW_DEVICE Walk walk_of(const Tile& tile) const {
    const int mn = of_a_ ? tile.row : first_column(params_, tile);
    const int extent = of_a_ ? tile.rows : params_.shape.columns;
    const int code_bytes = narrow_gemm::code_bytes(params_.weights.format, C.block_k());
    const int step = C.narrow_weights && !of_a_ ? code_bytes : C.block_k();
    return {source_.of(mn, extent, of_a_ ? cta_rank(params_) : 0, sharers()),
            source_,
            source_.batched ? tile.batch : 0,
            mn,
            tile.first_k_block * step,
            of_a_ ? kPanelRowBytes : code_bytes,
            step};
  }

  [[nodiscard]] TW_DEVICE bool loads_tables() const {
    return C.narrow_weights && !of_a_ && params_.problem.packed();
  }

  /// The scales and zeros of packed weights, for the k-block that the walk takes next.
  TW_DEVICE void load_tables(const Walk& walk, std::uint32_t to, ptx::Mbarrier& full) const {
    constexpr auto kNormal = ptx::CachePolicy::kNormal;
    const Packing& packing = params_.problem.packing;
    const ptx::Corner corner{.column = walk.mn >> source_.mn_shift,
                             .third = (2 * walk.k) >> packing.group_shift,
                             .fourth = walk.batch};
    ptx::tma_load(to + params_.weights.scales_start, params_.tables.scales, corner, full, kNormal);
    if (packing.zeros == nullptr) return;
    ptx::tma_load(to + params_.weights.zeros_start, params_.tables.zeros, corner, full, kNormal);
  }

  /// Memory would otherwise stand idle from the last load of one kernel to the first of the next.
  TW_DEVICE void prefetch(const Tile& tile) const {
    Walk walk = walk_of(tile);
    TW_NO_UNROLL for (int k_block = 0; k_block < min(tile.k_blocks, source_.early_k_blocks);
                      ++k_block) {
      walk.template take<false>([&](int, ptx::Corner box) { ptx::tma_prefetch(walk.map(), box); });
    }
  }

  TW_DEVICE void load(const Tile& tile, int opening_k_blocks) {
    const Walk walk = walk_of(tile);
    if (walk.just_one() && !source_.mn_major) [[likely]] {
      load</*OneBox=*/true>(walk, tile.k_blocks, opening_k_blocks);
    } else {
      load</*OneBox=*/false>(walk, tile.k_blocks, opening_k_blocks);
    }
  }

  template <bool OneBox>
  TW_DEVICE void load(Walk walk, int k_blocks, int opening_k_blocks) {
    const auto policy = source_.once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal;
    const int start = of_a_ ? 0 : params_.shared.a_bytes;
    const int ask_at = !asks() ? -1 : k_blocks - C.lookahead();  // For the next tile.
    ptx::pdl_wait();

    int k_block = 0;
    TW_NO_UNROLL do {
      if (k_block == opening_k_blocks) [[unlikely]] {
        stages_.wait_for_first();
      }
      stages_.wait_until_empty();
      ptx::Mbarrier& full = stages_.full();
      full.arrive_expecting((walk.extent * walk.row_bytes()) +
                            (loads_tables() ? params_.weights.loaded_table_bytes : 0));
      if (loads_tables()) load_tables(walk, stages_.address() + start, full);
      walk.template take<OneBox>([&](int offset, ptx::Corner corner) {
        const std::uint32_t to = stages_.address() + start + offset;
        sharers() == 1 ? ptx::tma_load(to, walk.map(), corner, full, policy)
                       : ptx::tma_multicast<2>(to, walk.map(), corner, full);
      });
      stages_.advance();
      barriers().tile_wanted.arrive(k_block == ask_at);
    }
    while (++k_block < k_blocks);
  }

  const Params& params_;
  bool of_a_;
  const Source& source_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
