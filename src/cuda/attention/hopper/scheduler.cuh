// The warp that decides which tile comes next. It stays one tile ahead of the loads, which hides
// its own latency and yet leaves the last tiles to whichever worker is free first.
#pragma once

#include "cuda/attention/hopper/params.h"
#include "cuda/attention/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"

namespace tilewright::cuda::hopper {

template <Config C>
class Scheduler {
 public:
  TW_DEVICE Scheduler(const Params& params, TileRing& ring) : params_(params), ring_(ring) {}

  TW_DEVICE void run() {
    if (block_rank<C>() != 0) return;
    if (C.transport == Transport::kBoxes && !params_.planned) return follow_order();
    follow_plan();
    if (params_.problem.layout != KvLayout::kDense) clear_padding();
  }

 private:
  static TW_DEVICE int worker() { return static_cast<int>(blockIdx.x / C.cluster); }
  static TW_DEVICE int workers() { return static_cast<int>(gridDim.x / C.cluster); }

  /// The index of this worker's n-th item. The first costs no access to memory.
  TW_DEVICE int claim(int n) {
    if (n == 0) return worker();
    ring_.begun.wait((n - 1) % 2);
    if (params_.plan == nullptr) return dealt_index(n, worker(), workers());
    int claimed = 0;
    if (lane_index() == 0) claimed = atomicAdd(&params_.plan->claimed, 1);
    return workers() + uniform(claimed);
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

  /// Each lane looks at one request, and the one that finds the item publishes it.
  TW_DEVICE void follow_plan() {
    ptx::warm_parameters(static_cast<const Job&>(params_));
    ptx::wait_for_predecessor();
    Plan& plan = *params_.plan;
    const PlannedRequest& likely = plan.requests()[min(lane_index(), params_.problem.batch - 1)];
    ptx::prefetch(&likely.before);
    ptx::prefetch(&likely.shares);
    Counts searched;  // A queue's items come in order, so its search resumes where it stopped.
    for (int n = 0;; ++n) {
      const int claimed = claim(n);
      if (claimed >= plan.counts.total()) return end(n);
      const auto [queue, item] = queue_place(plan.counts, claimed);
      for (int first = searched.in(queue);; first += 32) {
        const int request = min(first + lane_index(), params_.problem.batch - 1);
        const PlannedRequest& planned = plan.requests()[request];
        const int index = item - planned.before.in(queue);
        const bool holds_item = planned.queue == queue && index >= 0 && index < planned.items;
        const unsigned finders = __ballot_sync(kAllLanes, holds_item);
        if (finders == 0) continue;

        if (lane_index() == __ffs(static_cast<int>(finders)) - 1) {
          const int left = plan.counts.in(queue) - planned.before.in(queue) - planned.items;
          publish(n, planned_tile(params_.tiling, planned, request, index, left, workers()));
        }
        __syncwarp();
        TW_UNROLL for (int i = 0; i < kQueues; ++i) {
          if (i == queue) searched.items[i] = first;
        }
        break;
      }
    }
  }

  TW_DEVICE void publish(int n, Tile tile) {
    tile.scale = params_.scale;
    if constexpr (C.transport != Transport::kBoxes) {
      const AttentionProblem& problem = params_.problem;
      const auto of = [&](const HeadScale& scale) {
        return scale.at(tile.request_index, tile.kv_head);
      };
      tile.scale *= of(problem.q_scale) * of(problem.k_scale);
      tile.output_scale = of(problem.v_scale) * ptx::reciprocal(of(problem.out_scale));
    }
    ring_.publish<C.cluster>(n, tile);
  }

  TW_DEVICE void end(int n) {
    if (lane_index() == 0) ring_.publish<C.cluster>(n, Tile{});
  }

  /// Rows that belong to no request. The scheduler has time for them while its last tile runs.
  TW_DEVICE void clear_padding() {
    const AttentionProblem& problem = params_.problem;
    const Range used = problem.used_rows();
    const int element_bytes = size_of(problem.out.dtype);
    for (int i = worker(); i < problem.q_rows - used.size(); i += workers()) {
      const int query = i < used.begin ? i : i + used.size();
      TW_NO_UNROLL for (int head = 0; head < problem.heads; ++head) {
        auto* row = static_cast<uint2*>(problem.out.data) +
                    (problem.out.offset(0, head, query) * element_bytes / 8);
        TW_NO_UNROLL for (int j = lane_index(); j < problem.value_dim * element_bytes / 8; j += 32) {
          row[j] = {};
        }
        if (problem.lse.data != nullptr && lane_index() == 0) {
          static_cast<float*>(problem.lse.data)[problem.lse.offset(0, head, query)] = -INFINITY;
        }
      }
    }
  }

  const Params& params_;
  TileRing& ring_;
};

}  // namespace tilewright::cuda::hopper
