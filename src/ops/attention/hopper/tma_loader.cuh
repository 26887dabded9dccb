// The producer for dense and packed tensors: Q, K and V arrive as whole TMA boxes, and TMA clips
// the edges.
//
// That holds for packed requests too, by a choice of axes that params.h explains. So a neighbour's
// rows, which may be NaN, are out of bounds: never read, and never written.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// TMA coordinates of a request's row 0.
struct Origin {
  int row, request, wrap;

  static TW_DEVICE Origin of(const AttentionProblem& problem, const Tile& tile, int start,
                             int length) {
    if (problem.layout == KvLayout::kDense) return {0, tile.request_index, 0};
    return {kPackedRowAxis - length, start + length, kPackedRowAxis};
  }
  static TW_DEVICE Origin of_queries(const AttentionProblem& problem, const Tile& tile) {
    return of(problem, tile, tile.request.q_start, tile.request.q_len);
  }
  static TW_DEVICE ptx::Corner corner_of_queries(const Params& params, const Tile& tile,
                                                 int first_row, int column) {
    const Origin origin = of_queries(params.problem, tile);
    return {column, tile.first_head + (first_row % params.tiling.pack),
            origin.row + (first_row / params.tiling.pack), origin.request, origin.wrap};
  }
  static TW_DEVICE Origin of_keys(const AttentionProblem& problem, const Tile& tile) {
    return of(problem, tile, tile.request.kv_start, tile.request.kv_len);
  }
};

template <Config C, class Element>
struct TmaLoader {
  static TW_DEVICE void prefetch_maps(const Params& params) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out}) {
      ptx::prefetch_tensor_map(*map);
    }
  }

  template <class Buffer>
  static TW_DEVICE void load_queries(const Params& params, const Tile& tile, int first_row,
                                     Buffer& to, ptx::Mbarrier& full) {
    full.arrive_expecting(to.kBytes);
    TW_UNROLL for (int column = 0; column < to.kColumns; column += kPanelColumns) {
      ptx::tma_load(to.address() + to.offset(0, column), params.q,
                    Origin::corner_of_queries(params, tile, first_row, column), full,
                    ptx::CachePolicy::kEvictFirst);
    }
  }

  /// Loads a tile's K or V. In a cluster, each CTA multicasts a slice of every KV block to all.
  template <Side S, class Buffer, class Notify>
  static TW_DEVICE void load_kv_blocks(const Params& params, const Tile& tile,
                                       Pipeline<Buffer, C.stages>& pipeline, Notify notify) {
    const CUtensorMap& map = S == Side::kKeys ? params.k : params.v;
    const Origin origin = Origin::of_keys(params.problem, tile);
    const int slice = cta_rank<C>() * (C.keys / C.cluster);
    const int lowest = origin.row + tile.first_key + slice;
    const int head = tile.kv_head;
    const bool is_mapped = C.sums_up_masks() && tile.masking == Masking::kValues;
    int skipped = is_mapped ? MappedTile::map_of(tile).skipped_keys() : 0;  // Below the walk.
    TW_NO_UNROLL for (int key = lowest + ((tile.kv_blocks - 1) * C.keys); key >= lowest;
                      key -= C.keys) {
      notify(key - (lowest - tile.first_key));
      if (skipped > 0) skipped = MappedTile::map_of(tile).at_or_below(key + skipped) - key;
      const std::uint32_t to = pipeline.wait_until_empty().address() + (slice * kPanelRowBytes);
      pipeline.full().arrive_expecting(Buffer::kBytes);
      TW_UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        const ptx::Corner corner{panel * kPanelColumns, key + skipped, head, origin.request,
                                 origin.wrap};
        const std::uint32_t address = to + (panel * Buffer::kPanelBytes);
        if constexpr (C.cluster == 1) {
          ptx::tma_load(address, map, corner, pipeline.full(), ptx::CachePolicy::kNormal);
        } else {
          ptx::tma_multicast<C.cluster>(address, map, corner, pipeline.full());
        }
      }
      pipeline.advance();
    }
  }

  /// wgmma sees what TMA wrote without a fence.
  static TW_DEVICE void fence_loads(const Params& /*params*/, bool /*at_edge*/) {}
};

}  // namespace tilewright::cuda::hopper
