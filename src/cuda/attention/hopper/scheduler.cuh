// Decides which tile comes next. The scheduler's warp stays a few blocks ahead of the loads, which
// hides its own latency and yet leaves the last tiles to whichever worker is free first.
#pragma once

#include <cuda/atomic>

#include "cuda/attention/hopper/params.h"
#include "cuda/attention/hopper/planner.cuh"
#include "cuda/attention/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"

namespace tilewright::cuda::hopper {

template <Config C>
class Scheduler {
 public:
  TW_DEVICE Scheduler(const Params& params, Storage<C>& storage)
      : params_(params), storage_(storage) {}

  /// For all of a block's threads, before they part ways. If each request has a thread, those that
  /// hold this worker's first items publish them at once: one, or all if items are dealt.
  TW_DEVICE void plan() {
    if (!planned() || block_rank<C>() != 0 || threadIdx.x >= Planner::kThreads) return;
    ptx::wait_for_predecessor();
    if (!starts_at_once() && blockIdx.x != 0) return;
    if constexpr (C.transport != Transport::kBoxes) prefetch_table();
    const auto [counts, request, index] = Planner(params_, storage_.planning).run();
    const int rounds = !starts_at_once() ? 0 : params_.claims ? 1 : kMostDealtRounds + 1;
    TW_NO_UNROLL for (int n = 0; n < rounds; ++n) {
      const int item = dealt_index(n, worker(), params_.workers);
      if (item >= counts.total() || n == kMostDealtRounds) {
        if (threadIdx.x == 0) end(n);
        break;
      }
      const QueuePlace place = queue_place(counts, item);
      if (request.holds(place)) publish_item(n, place, counts, request, index);
    }
    if (blockIdx.x == 0) Planner::sync();
  }

  /// For the scheduler's warp.
  TW_DEVICE void run() {
    if (planned() && blockIdx.x == 0) {
      __threadfence();  // Other blocks, and the merge of shares as soon as it starts, read the
                        // plan.
      ready().store(1, ::cuda::memory_order_relaxed);
    }
    ptx::admit_successor();
    if (block_rank<C>() != 0) return;
    if (!planned()) return follow_order();
    if (params_.claims) follow_plan();
    if (params_.problem.layout != KvLayout::kDense) clear_padding();
  }

 private:
  static_assert(kMostDealtRounds < TileRing::kSlots, "the ring takes all dealt items at once");

  [[nodiscard]] TW_DEVICE auto ready() const {
    return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(params_.plan->ready);
  }
  static TW_DEVICE int worker() { return static_cast<int>(blockIdx.x / C.cluster); }
  [[nodiscard]] TW_DEVICE bool planned() const {
    return C.transport != Transport::kBoxes || params_.planned;
  }
  [[nodiscard]] TW_DEVICE bool starts_at_once() const {
    return params_.problem.batch <= Planner::kThreads;
  }

  /// The loaders' first read of the block table can then hit in L2.
  TW_DEVICE void prefetch_table() const {
    const Indices& table = params_.problem.block_table;
    const std::int64_t bytes = params_.problem.batch * table.row * (table.wide ? 8 : 4);
    const unsigned offset = ((threadIdx.x * gridDim.x) + blockIdx.x) * 128;
    if (offset < bytes) ptx::prefetch(static_cast<const std::byte*>(table.data) + offset);
  }

  /// The index of this worker's n-th item. The first costs no access to memory.
  TW_DEVICE int claim(int n) {
    if (n == 0) return worker();
    storage_.ring.wanted.wait((n - 1) % 2);
    if (!params_.claims) return dealt_index(n, worker(), params_.workers);
    int claimed = 0;
    if (lane_index() == 0) claimed = atomicAdd(&params_.plan->claimed, 1);
    return params_.workers + uniform(claimed);
  }

  /// Reads no global memory before the K loader has begun, so it need not wait for the predecessor.
  TW_DEVICE void follow_order() {
    const Tiling& tiling = params_.tiling;
    const Request request{.q_len = params_.problem.q_rows, .kv_len = params_.problem.kv_rows};
    for (int n = 0;; ++n) {
      const int index = claim(n);
      if (index >= params_.order.groups * params_.order.tiles) return end(n);
      const auto [group, tile] = params_.order.at(index);
      if (lane_index() == 0) {
        publish(n, tiling.tile(request, group / tiling.groups, group % tiling.groups, tile));
      }
      __syncwarp();
    }
  }

  /// Each lane looks at one request, and the one that holds the item publishes it.
  TW_DEVICE void follow_plan() {
    const Counts& counts = params_.plan->counts;
    Counts searched;  // A queue's items come in order, so its search resumes where it stopped.
    if (starts_at_once() && storage_.ring.wait(0).blocks == 0) return;
    while (ready().load(::cuda::memory_order_acquire) == 0) __nanosleep(500);
    for (int n = starts_at_once() ? 1 : 0;; ++n) {
      const int claimed = claim(n);
      if (claimed >= counts.total()) return end(n);
      const QueuePlace place = queue_place(counts, claimed);
      for (int first = searched.in(place.queue);; first += 32) {
        const int index = min(first + lane_index(), params_.problem.batch - 1);
        const PlannedRequest& request = params_.plan->requests()[index];
        const unsigned finders = __ballot_sync(kAllLanes, request.holds(place));
        if (finders == 0) continue;
        if (lane_index() == __ffs(static_cast<int>(finders)) - 1) {
          publish_item(n, place, counts, request, index);
        }
        __syncwarp();
        searched.set(place.queue, first);
        break;
      }
    }
  }

  TW_DEVICE void publish_item(int n, QueuePlace place, const Counts& counts,
                              const PlannedRequest& request, int request_index) {
    publish(n,
            planned_tile(params_.tiling, counts, request, request_index, place, params_.workers));
  }

  TW_DEVICE void publish(int n, Tile tile) {
    const AttentionProblem& problem = params_.problem;
    tile.scale = params_.scale;
    if constexpr (C.transport != Transport::kBoxes) {
      const auto of = [&](const HeadScale& scale) {
        return scale.at(tile.request_index, tile.kv_head);
      };
      tile.scale *= of(problem.q_scale) * of(problem.k_scale);
      tile.output_scale = of(problem.v_scale) * ptx::reciprocal(of(problem.out_scale));
    }
    if constexpr (C.shapes_logits) tile.shaped = params_.shaped || !folds_into_softmax(tile.scale);
    storage_.ring.template publish<C.cluster>(n, tile);
  }

  TW_DEVICE void end(int n) {
    if (lane_index() == 0) storage_.ring.template publish<C.cluster>(n, Tile{});
  }

  /// Rows that belong to no request. The scheduler has time for them while its last tile runs.
  TW_DEVICE void clear_padding() {
    const AttentionProblem& problem = params_.problem;
    const Range used = problem.used_rows();
    const int element_bytes = size_of(problem.out.dtype);
    for (int i = worker(); i < problem.q_rows - used.size(); i += params_.workers) {
      const int query = i < used.begin ? i : i + used.size();
      TW_NO_UNROLL for (int head = 0; head < problem.heads; ++head) {
        auto* row = static_cast<uint2*>(problem.out.data) +
                    (problem.out.offset(0, head, query) * element_bytes / 8);
        TW_NO_UNROLL for (int j = lane_index(); j < problem.value_dim * element_bytes / 8;
                          j += 32) {
          row[j] = {};
        }
        if (problem.lse.data != nullptr && lane_index() == 0) {
          static_cast<float*>(problem.lse.data)[problem.lse.offset(0, head, query)] = -INFINITY;
        }
      }
    }
  }

  const Params& params_;
  Storage<C>& storage_;
};

}  // namespace tilewright::cuda::hopper
