// The tile scheduler of the persistent kernel: one warp that decides which tile comes next. It
// stays a few KV blocks ahead of the loads, which hides its own latency and yet leaves the last
// tiles to whichever worker is free first.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/tile_counter.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/prefetch.cuh"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/schedule/planner.cuh"

namespace tilewright::cuda::hopper {

using schedule::Counts;
using schedule::Planner;
using schedule::QueuePlace;

template <Config C>
class TileScheduler {
 public:
  TW_DEVICE TileScheduler(const Params& params, Storage<C>& storage)
      : params_(params), storage_(storage) {}

  /// All of a CTA's threads call this before they take their roles. As a rule every worker makes
  /// the plan and finds its first tile. With more requests than the planner has threads, or with
  /// shared prefixes, CTA 0 plans for all.
  TW_DEVICE void plan() {
    if (!planned() || cta_rank<C>() != 0 || threadIdx.x >= Planner::kThreads) return;
    if constexpr (C.reads_pages()) prefetch_table(params_.problem);
    bool by_one_cta = params_.problem.batch > Planner::kThreads;
    if (by_one_cta || !guess()) [[unlikely]]
      by_one_cta = plan_with_care(by_one_cta);
    if (threadIdx.x == 0) storage_.planning.by_one_cta = by_one_cta;
    __syncwarp();
  }

  /// The scheduler's warp calls this, and publishes tiles until none is left.
  TW_DEVICE void run() {
    if (params_.dynamic && blockIdx.x == 0) {
      ptx::pdl_wait();
      tile_counter().open();
    }
    // With several CTAs to an SM, the next kernel is let in late: its CTAs would otherwise take the
    // SMs' spare places, and crowd onto a few SMs.
    if constexpr (C.ctas_per_sm == 1) ptx::pdl_launch_dependents();
    if (cta_rank<C>() != 0) return;
    planned() ? follow_plan() : follow_order();
    if constexpr (C.ctas_per_sm > 1) ptx::pdl_launch_dependents();
    // If the combine kernel follows, it closes the tile counter, whose flag shows it the plan.
    if (params_.dynamic && params_.partials.rows == 0) tile_counter().leave();
    if (params_.problem.layout != KvLayout::kDense) fill_unplanned_rows();
  }

 private:
  [[nodiscard]] TW_DEVICE TileCounter tile_counter() const {
    return {params_.plan->tile_counter, params_.token, params_.workers};
  }
  static TW_DEVICE int worker() { return static_cast<int>(blockIdx.x / C.cluster); }
  [[nodiscard]] TW_DEVICE bool planned() const {
    return C.transport != Transport::kTma || params_.planned;
  }

  /// The previous kernel seldom writes the lengths. So plan while it runs (PDL), and then check.
  TW_DEVICE bool guess() {
    Planner planner(params_, storage_.planning);
    const Planner::Result plan = planner.run</*Guess=*/true>();
    const bool drafted = draft_first_tile(plan);
    if constexpr (C.reads_pages()) prefetch_keys<C>(params_, storage_.ring.tiles[0], plan.counts);
    ptx::pdl_wait();
    ptx::invalidate_l1();
    if (planner.is_outdated<C.reads_pages()>(plan)) [[unlikely]]
      return false;
    begin(planner, plan, drafted);
    return true;
  }

  /// Returns whether CTA 0 has planned for all.
  TW_DEVICE bool plan_with_care(bool by_one_cta) {
    ptx::pdl_wait();
    if (by_one_cta && blockIdx.x != 0) return true;
    Planner planner(params_, storage_.planning);
    planner.find_faults();
    if (C.reads_pages() && planner.expects_prefixes()) {
      if (blockIdx.x != 0) return true;
      by_one_cta = true;
      planner.find_prefixes(storage_.prefix_scratch());
      ptx::fence_async_proxy();
    }
    TW_NO_UNROLL for (;; planner.drop_prefixes()) {
      const Planner::Result plan = planner.run</*Guess=*/false>();
      const bool drafted = draft_first_tile(plan);
      if (planner.has_prefixes() && plan.counts.total() == 0) continue;  // They did not fit.
      begin(planner, plan, drafted && !by_one_cta);
      return by_one_cta;
    }
  }

  TW_DEVICE void begin(const Planner& planner, const Planner::Result& plan, bool publishes) {
    if (publishes) publish(0, storage_.ring.tiles[0]);
    __syncwarp();
    if (blockIdx.x == 0) planner.store(plan);
  }

  /// Writes this worker's first tile to the ring, unpublished. Returns true in the one thread that
  /// does so, which is the one whose request holds the tile.
  TW_DEVICE bool draft_first_tile(const Planner::Result& plan) {
    const QueuePlace place = queue_place(plan.counts, worker());
    const bool exists = worker() < plan.counts.total();
    const bool drafts = exists ? plan.planned.holds(place) : threadIdx.x == 0;
    if (drafts) {
      static_cast<Tile&>(storage_.ring.tiles[0]) =
          !exists ? Tile{}
                  : planned_tile(params_.tiling, plan.counts, plan.planned, plan.request_index,
                                 place, params_.workers);
    }
    schedule::sync_planner();
    return drafts;
  }

  /// The index of this worker's n-th item. The first costs no access to memory.
  TW_DEVICE int next_item(int n) {
    if (n == 0) return worker();
    storage_.ring.wanted.wait((n - 1) % 2);
    if (!params_.dynamic) {
      __syncwarp();  // Every lane must see this phase before the tile that leads to the next one.
      return params_.order.dealt(n, worker(), params_.workers);
    }
    if (n == 1 && !planned()) tile_counter().join();
    return tile_counter().next();
  }

  /// Takes tiles from `order`. Without a mask it reads no global memory before the K loader has
  /// begun, and so needs no pdl_wait() of its own.
  TW_DEVICE void follow_order() {
    const schedule::Tiling& tiling = params_.tiling;
    const Request request{.q_len = params_.problem.q_rows, .kv_len = params_.problem.kv_rows};
    for (int n = 0;; ++n) {
      const int index = next_item(n);
      if (index >= params_.order.groups * params_.order.tiles) return end(n);
      const auto [group, in_group] = params_.order.at(index);
      Tile tile = tiling.tile(request, group / tiling.groups, group % tiling.groups, in_group);
      if constexpr (C.sums_up_masks()) {
        if (params_.mask_rows.data != nullptr) fit_to_mask(n, tile);
        if (tile.masking == Masking::kValues) map_mask(n, tile);
      }
      if (lane_index() == 0) publish(n, tile);
      __syncwarp();
    }
  }

  [[nodiscard]] TW_DEVICE std::int64_t mask_row(const Tile& tile, int in_tile) const {
    const int row = tile.first_row + in_tile;
    return params_.mask_rows.index(tile.request_index,
                                   tile.first_head + (row % params_.tiling.pack),
                                   params_.tiling.query_of(tile.request, row));
  }

  /// For the whole warp. Drops the keys at either end that the mask hides from all the tile's rows.
  TW_DEVICE void fit_to_mask(int n, Tile& tile) const {
    const schedule::Tiling& tiling = params_.tiling;
    ptx::pdl_wait();
    Range any{.begin = kMaxLength, .end = 0};
    Range all{.begin = 0, .end = kMaxLength};
    bool solid = true;
    _Pragma("unroll 3") for (int first = 0; first < C.rows(); first += 32) {
      const schedule::MaskRow own = params_.mask_rows.data[mask_row(tile, first + lane_index())];
      const Range keys = own.keys();
      if (keys.size() > 0)
        any = {.begin = min(any.begin, keys.begin), .end = max(any.end, keys.end)};
      all = {.begin = max(all.begin, keys.begin), .end = min(all.end, keys.end)};
      solid &= own.is_solid();
    }
    const int end = min(tile.keys.end, __reduce_max_sync(kAllLanes, any.end));
    const int begin = max(tile.keys.begin, __reduce_min_sync(kAllLanes, any.begin));
    tiling.set_keys(tile, begin < end ? Range{.begin = begin, .end = end} : Range{});
    if (!__all_sync(kAllLanes, solid)) {
      tile.masking = Masking::kValues;
    } else if (__any_sync(kAllLanes, all.begin > begin || all.end < end)) {
      tile.masking = Masking::kRows;
      all = {.begin = __reduce_max_sync(kAllLanes, all.begin),
             .end = __reduce_min_sync(kAllLanes, all.end)};
      if (lane_index() == 0) storage_.ring.tiles[n % storage_.ring.kSlots].seen_by_all = all;
    }
  }

  /// For the whole warp. Drops the hidden KV blocks between those ends.
  TW_DEVICE void map_mask(int n, Tile& tile) const {
    static_assert(C.cluster == 1 && (1 << schedule::stretch_shift(0)) % C.keys == 0);
    schedule::Stretches rows;
    _Pragma("unroll 2") for (int first = 0; first < C.rows(); first += 32) {
      rows.add(params_.mask_rows.stretches[mask_row(tile, first + lane_index())]);
    }
    const schedule::MaskMap map(schedule::across_warp(rows), params_.mask_rows.shift, C.keys, tile);
    if (lane_index() == 0) storage_.ring.tiles[n % storage_.ring.kSlots].map = map;
  }

  /// Takes tiles from the plan. Each lane looks at one request, and the one that holds the item
  /// publishes it.
  TW_DEVICE void follow_plan() {
    const Counts& counts = params_.plan->counts;
    Counts searched;  // A queue's items come in order, so its search resumes where it stopped.
    tile_counter().join();
    const bool has_begun = !storage_.planning.by_one_cta;
    if (has_begun && storage_.ring.wait(0).kv_blocks == 0) return;
    if (!C.wide() && !C.tcgen05 && params_.is_short) return deal_plan(has_begun ? 1 : 0);
    const int last_entry = params_.plan->entries - 1;
    for (int n = has_begun ? 1 : 0;; ++n) {
      const int item = next_item(n);
      if (item >= counts.total()) return end(n);
      const QueuePlace place = queue_place(counts, item);
      for (int first = searched.in(place.queue);; first += 32) {
        const int index = min(first + lane_index(), last_entry);
        const schedule::PlannedRequest& request = params_.plan->requests()[index];
        const unsigned finders = __ballot_sync(kAllLanes, request.holds(place));
        if (finders == 0) continue;
        if (lane_index() == __ffs(static_cast<int>(finders)) - 1) {
          publish(n, planned_tile(params_.tiling, counts, request, index, place, params_.workers));
        }
        __syncwarp();
        searched.set(place.queue, first);
        break;
      }
    }
  }

  /// Finding a tile takes longer than a short one runs, so each lane finds one for a later round.
  TW_DEVICE void deal_plan(int n) {
    const Counts& counts = params_.plan->counts;
    for (;;) {
      const int item = schedule::dealt_in_rotation(n + lane_index(), worker(), params_.workers);
      Tile tile;
      if (item < counts.total()) {
        const QueuePlace place = queue_place(counts, item);
        const schedule::PlannedRequest* entries = params_.plan->requests();
        const int entry = find_holder(entries, params_.plan->entries, counts, place);
        tile = planned_tile(params_.tiling, counts, entries[entry], entry, place, params_.workers);
        complete(tile);
      }
      TW_NO_UNROLL for (int lane = 0; lane < 32; ++lane, ++n) {
        if (n > 0) storage_.ring.wanted.wait((n - 1) % 2);
        const bool ends = __shfl_sync(kAllLanes, tile.kv_blocks, lane) == 0;
        if (lane_index() == lane) storage_.ring.template publish<C.cluster>(n, tile);
        if (ends) return;
      }
    }
  }

  TW_DEVICE void publish(int n, Tile tile) {
    complete(tile);
    storage_.ring.template publish<C.cluster>(n, tile);
  }

  /// Adds what the schedule knows nothing of: scales, and how logits are shaped.
  TW_DEVICE void complete(Tile& tile) const {
    const AttentionProblem& problem = params_.problem;
    tile.scale = params_.scale;
    if (C.gathers() && params_.lists.last_lengths.data != nullptr) {
      const Lists& lists = params_.lists;
      const int end =
          lists.last_start + lists.last_lengths.clamped(tile.request_index, 0, tile.keys.end);
      if (end < tile.keys.end)
        params_.tiling.set_keys(tile, {.begin = tile.keys.begin, .end = end});
    }
    if constexpr (C.reads_pages()) {
      const auto of = [&](const HeadScale& scale) {
        return scale.at(tile.request_index, tile.kv_head);
      };
      tile.scale *= of(problem.q_scale) * of(problem.k_scale);
      tile.output_scale = of(problem.v_scale) * ptx::reciprocal(of(problem.out_scale));
    }
    if constexpr (C.shapes_logits) choose_shaping(tile);
  }

  TW_DEVICE void choose_shaping(Tile& tile) const {
    const AttentionProblem& problem = params_.problem;
    if (!C.sums_up_masks() && problem.mask.data != nullptr) tile.masking = Masking::kValues;
    const bool biased =
        params_.biased || (tile.masking == Masking::kValues && problem.mask.dtype != DType::kBool);
    const bool capped = problem.softcap != 0.0F;
    const float scale = capped ? tile.scale * ptx::reciprocal(problem.softcap) : tile.scale;
    if (biased || !folds_into_softmax(scale) || (capped && !folds_into_softmax(problem.softcap))) {
      tile.shaping = Shaping::kLogits;
    } else if (capped) {
      tile.shaping = Shaping::kCapped;
      tile.scale = scale;
    }
  }

  TW_DEVICE void end(int n) {
    if (lane_index() == 0) storage_.ring.template publish<C.cluster>(n, Tile{});
  }

  /// Writes the rows that no tile covers: zeros for padding, and NaN for requests with wrong
  /// lengths. The scheduler has time for this while its last tile runs.
  TW_DEVICE void fill_unplanned_rows() {
    const AttentionProblem& problem = params_.problem;
    const schedule::Faults faults = params_.plan->faults;
    const int step = faults.exist ? 1 : problem.batch + 1;
    TW_NO_UNROLL for (int segment = 0; segment <= problem.batch + 1; segment += step) {
      const bool poisoned = problem.is_poisoned(segment, faults.damage);
      if (poisoned || problem.is_padding(segment)) {
        fill(problem.query_boundaries().rows_of(segment, faults.damage), poisoned);
      }
    }
  }

  TW_DEVICE void fill(Range queries, bool poisoned) {
    const AttentionProblem& problem = params_.problem;
    const int element_bytes = size_of(problem.out.dtype);
    const std::uint32_t bits = poisoned ? nan_bits(element_bytes) : 0;
    for (int query = queries.begin + worker(); query < queries.end; query += params_.workers) {
      TW_NO_UNROLL for (int head = 0; head < problem.heads; ++head) {
        auto* row = static_cast<uint2*>(problem.out.data) +
                    (problem.out.offset(0, head, query) * element_bytes / 8);
        TW_NO_UNROLL for (int j = lane_index(); j < problem.value_dim * element_bytes / 8;
                          j += 32) {
          row[j] = {bits, bits};
        }
        if (problem.lse.data != nullptr && lane_index() == 0) {
          static_cast<float*>(problem.lse.data)[problem.lse.offset(0, head, query)] =
              poisoned ? NAN : -INFINITY;
        }
      }
    }
  }

  const Params& params_;
  Storage<C>& storage_;
};

}  // namespace tilewright::cuda::hopper
