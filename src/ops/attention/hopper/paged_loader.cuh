// The producer for paged caches and split-KV. Every row finds its own address, so pages may have
// any size and a tile may hold any number of heads. KV blocks in large enough pages still go by
// TMA, and the others by cp.async. So does a KV block of V with unused slots, which cp.async can
// fill with zeros: they may hold NaN, and 0 x NaN would reach the output. NaN in K does no harm, as
// masking a score overwrites it.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/hopper/tma_loader.cuh"

namespace tilewright::cuda::hopper {

/// Makes the tile's results NaN. Consumers see this in time, as it precedes the keys' `full`.
TW_DEVICE void poison(Tile& tile, bool condition) {
  if (__any_sync(kAllLanes, condition)) [[unlikely]] {
    if (lane_index() == 0) tile.output_scale = NAN;
    __threadfence_block();
    __syncwarp();
  }
}

template <Config C, class Element>
class PagedLoader {
 public:
  static TW_DEVICE void prefetch_maps(const Params& params) {
    if (params.boxed_queries) ptx::prefetch_tensor_map(params.q);
    if (params.boxed_output) ptx::prefetch_tensor_map(params.out);
    if (params.box_keys == 0) return;
    ptx::prefetch_tensor_map(params.k);
    ptx::prefetch_tensor_map(params.v);
  }

  /// Into L2.
  static TW_DEVICE void prefetch_queries(const Params& params, const Tile& tile, int first_row) {
    const int column = kPanelColumns * lane_index();
    if (params.boxed_queries && 2 * column < params.problem.dim * size_of(params.problem.q.dtype)) {
      ptx::tma_prefetch(params.q, Origin::corner_of_queries(params, tile, first_row, column));
    }
    __syncwarp();
  }

  /// e4m3 queries that are to be widened go to the end of their tile.
  static TW_DEVICE void load_queries(const Params& params, const Tile& tile, int first_row,
                                     typename Storage<C>::QueryTile& to, ptx::Mbarrier& full) {
    if constexpr (C.widens()) {
      if (params.problem.q.dtype == DType::kFloat8E4M3) {
        return load_rows(params, tile, first_row,
                         reinterpret_cast<Float8Tail<kWarpgroupRows, C.dim>&>(to), full);
      }
    }
    load_rows(params, tile, first_row, to, full);
  }

  template <class Buffer>
  static TW_DEVICE void load_rows(const Params& params, const Tile& tile, int first_row, Buffer& to,
                                  ptx::Mbarrier& full) {
    const AttentionProblem& problem = params.problem;
    const int rows = params.tiling.rows_of(tile.request);
    if (first_row >= rows) return full.arrive();
    if (params.boxed_queries) {
      if (lane_index() == 0) {
        full.arrive_times(kOtherLanes);
        TmaLoader<C, Element>::load_queries(params, tile, first_row, to, full);
      }
      return __syncwarp();
    }

    const void* sources[kWarpgroupTileRows / 32];
    TW_UNROLL for (int i = 0; i < kWarpgroupTileRows / 32; ++i) {
      const int row = first_row + (32 * i) + lane_index();
      const std::int64_t offset =
          problem.q.offset(tile.request_index, tile.first_head + (row % params.tiling.pack),
                           tile.request.q_start + (row / params.tiling.pack));
      sources[i] = row < rows ? address_of(problem.q, offset, size_of(problem.q.dtype)) : nullptr;
    }
    copy_rows(to, sources, problem.dim * size_of(problem.q.dtype) / 2);
    full.arrive_after_copies();
  }

  /// Loads a tile's K or V. Each lane looks up one box, so one read of the page table serves
  /// several KV blocks. That read comes before the wait for an empty stage, which hides its
  /// latency.
  template <Side S, class Buffer, int Stages, class Notify>
  static TW_DEVICE void load_kv_blocks(const Params& params, Tile& tile,
                                       Pipeline<Buffer, Stages>& pipeline, Notify notify) {
    constexpr bool kKeys = S == Side::kKeys;
    const AttentionProblem& problem = params.problem;
    const int lowest = tile.first_key;
    int looked_up = kMaxLength;  // The first key of lane 0's box.
    Slot box[1];
    TW_NO_UNROLL for (int key = lowest + ((tile.kv_blocks - 1) * C.keys); key >= lowest;
                      key -= C.keys) {
      notify(key);
      const bool all_used = key >= tile.keys.begin && key + C.keys <= tile.request.kv_len;
      if (params.box_keys > 0 && (all_used || (kKeys && !C.values_in_keys))) {
        if (key < looked_up) {
          looked_up = key + C.keys - (32 * params.box_keys);
          locate(params, tile, looked_up + (lane_index() * params.box_keys),
                 {.begin = lowest, .end = tile.request.kv_len}, box);
        }
        load_boxes<S>(params, tile, box[0], looked_up + (lane_index() * params.box_keys) - key,
                      pipeline);
      } else {
        const int columns = kKeys ? problem.dim : problem.value_dim;
        gather<S>(params, tile, C.reads_float8() ? columns / 2 : columns, key, pipeline);
      }
      pipeline.advance();
    }
  }

  /// cp.async writes through the generic proxy, and wgmma reads through the asynchronous one. Where
  /// pages allow TMA, cp.async brings only Q and a tile's first and last KV blocks.
  static TW_DEVICE void fence_loads(const Params& params, bool at_edge) {
    if (at_edge ||
        (params.box_keys == 0 && !C.widens() && C.transport != Transport::kGatheredFloat8))
      ptx::fence_async_proxy();
  }

 private:
  static constexpr int kOtherLanes = 31;  ///< Lane 0 arrives for these too, if TMA does the work.
  static constexpr int kRowLanes = 8;     ///< Each moves 16 bytes of a panel's row.
  static constexpr int kRowsAtOnce = 32 / kRowLanes;

  // Negative pages read as zeros, under TMA too.
  static constexpr int kNoPage = -1;
  static constexpr int kBadPage = -2;  ///< The table entry lies outside the pool.

  /// A key's place in K or V. A dense request counts as one page.
  struct Slot {
    int page = kNoPage, row = 0;
  };

  /// Finds every 32nd key from `first`, if it is `wanted`. There is no branch between the reads of
  /// the table, so they overlap.
  template <int Count>
  static TW_DEVICE void locate(const Params& params, const Tile& tile, int first, Range wanted,
                               Slot (&slots)[Count]) {
    const AttentionProblem& problem = params.problem;
    const auto fill = [&](auto slot_of) {
      TW_UNROLL for (int i = 0; i < Count; ++i) {
        const int key = first + (32 * i);
        const bool is_wanted = key >= wanted.begin && key < wanted.end;
        slots[i] = slot_of(is_wanted ? key : 0);
        if (!is_wanted) slots[i].page = kNoPage;
      }
    };
    const auto from_table = [&](const auto* table) {
      table += tile.request_index * problem.block_table.row;
      fill([&](int own_key) {
        const int key = tile.request.kv_start + own_key;  // After a shared prefix.
        const auto page = table[key / params.page_size * problem.block_table.column];
        return Slot{page >= 0 && page < problem.pages ? static_cast<int>(page) : kBadPage,
                    key % params.page_size};
      });
    };
    if (problem.layout != KvLayout::kPaged) {
      const int page = problem.layout == KvLayout::kDense ? tile.request_index : 0;
      fill([&](int key) { return Slot{page, tile.request.kv_start + key}; });
    } else if (problem.block_table.wide) {
      from_table(static_cast<const std::int64_t*>(problem.block_table.data));
    } else {
      from_table(static_cast<const std::int32_t*>(problem.block_table.data));
    }
  }

  /// Loads one KV block by TMA. `row` is where the lane's box starts in it; lanes outside it rest.
  template <Side S, class Buffer, int Stages>
  static TW_DEVICE void load_boxes(const Params& params, Tile& tile, Slot box, int row,
                                   Pipeline<Buffer, Stages>& pipeline) {
    const CUtensorMap& map = S == Side::kKeys ? params.k : params.v;
    const int head = tile.kv_head;
    const bool read_once = params.tiling.rows_of(tile.request) <= C.rows();
    // In a short tile, a second load in flight only delays the first.
    if (Stages == 2 && !C.reads_float8() && read_once && tile.kv_blocks <= 8)
      pipeline.wait_for_last_load();
    // Such a stage is held from its load through its widening to its P V, so that load must be
    // quick.
    if (C.widens_in_place() && row >= 0 && row < C.keys) {
      TW_UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        ptx::tma_prefetch(map, {panel * kPanelColumns, box.row, head, box.page});
      }
    }
    if constexpr (C.widens_in_place()) __syncwarp();
    const std::uint32_t to = pipeline.wait_until_empty().address() + (row * Buffer::kRowBytes);
    if constexpr (S == Side::kKeys) poison(tile, box.page == kBadPage);
    if (lane_index() == 0) {
      pipeline.full().arrive_times(kOtherLanes);
      pipeline.full().arrive_expecting(Buffer::kBytes);
    }
    if (row >= 0 && row < C.keys) {
      TW_UNROLL for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        ptx::tma_load(to + (panel * Buffer::kPanelBytes), map,
                      {panel * kPanelColumns, box.row, head, box.page}, pipeline.full(),
                      read_once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal);
      }
    }
    __syncwarp();
  }

  template <Side S, class Buffer, int Stages>
  static TW_DEVICE void gather(const Params& params, Tile& tile, int columns, int first_key,
                               Pipeline<Buffer, Stages>& pipeline) {
    const Strided& tensor = S == Side::kKeys ? params.problem.k : params.problem.v;
    Slot slots[C.keys / 32];
    locate(params, tile, first_key + lane_index(), tile.keys, slots);
    const void* sources[C.keys / 32];
    bool has_bad_page = false;
    TW_UNROLL for (int i = 0; i < C.keys / 32; ++i) {
      const auto [page, row] = slots[i];
      const void* source =
          address_of(tensor, tensor.offset(page, tile.kv_head, row), C.reads_float8() ? 1 : 2);
      sources[i] = page >= 0 ? source : nullptr;
      has_bad_page |= page == kBadPage;
    }
    copy_rows(pipeline.wait_until_empty(), sources, columns);
    if constexpr (S == Side::kKeys) poison(tile, has_bad_page);
    pipeline.full().arrive_after_copies();
  }

  static TW_DEVICE const void* address_of(const Strided& tensor, std::int64_t offset, int bytes) {
    return static_cast<const std::byte*>(tensor.data) + (offset * bytes);
  }

  /// `sources` holds the address of every 32nd row from the lane's own, or null for a row of zeros.
  /// Eight lanes move each row.
  template <class Buffer, int Count>
  static TW_DEVICE void copy_rows(Buffer& to, const void* (&sources)[Count], int columns) {
    const int column = lane_index() % kRowLanes * 8;
    TW_NO_UNROLL for (int i = 0; i < Count; ++i) {
      TW_UNROLL for (int first = 0; first < 32; first += kRowsAtOnce) {
        const int finder = first + (lane_index() / kRowLanes);
        const auto* source = reinterpret_cast<const std::byte*>(
            __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(sources[0]), finder));
        if (2 * column >= Buffer::kRowBytes) continue;
        ptx::copy_async_strided<Buffer::kPanels, Buffer::kPanelBytes, kPanelRowBytes>(
            to.address() + to.offset((32 * i) + finder, column), source + (2 * column),
            source != nullptr ? (columns - column + kPanelColumns - 1) / kPanelColumns : 0);
      }
      // Shift down: registers cannot be indexed, and unrolled this would be a third of the kernel.
      TW_UNROLL for (int next = 1; next < Count; ++next) sources[next - 1] = sources[next];
    }
  }
};

}  // namespace tilewright::cuda::hopper
