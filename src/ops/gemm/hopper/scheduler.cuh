// Decides which tile comes next, so that dense and grouped products can share their main loop.
// It is one warp. Groups are scheduled by a cluster's first block, and dense tiles by each block.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/tile_counter.cuh"
#include "ops/gemm/hopper/storage.cuh"

namespace tilewright::cuda::hopper_gemm {

/// It reads no memory, and so can run ahead of the previous kernel.
TW_DEVICE void schedule_dense(const Params& params) {
  if (lane_index() != 0) return;
  for (int n = 0;; ++n) {
    const int item = worker_index(params) + (n * params.workers);
    const Tile tile = params.order.at(params.tiling, params.problem.rows, item);
    barriers().publish(n, tile, /*cluster=*/1);
    if (tile.rows == 0) return;
  }
}

/// Finds tiles by their rising numbers. Each lane holds one of 32 consecutive groups, and the rows
/// past the last offset count as one more. Groups that the damage touches have no tiles.
class GroupWalk {
 public:
  explicit TW_DEVICE GroupWalk(const Params& params, Damage damage = {})
      : params_(params), damage_(damage), ahead_(offset(0)) {}

  /// The tile has no rows if the number is past the last.
  TW_DEVICE Tile find(int number) {
    while (number >= last(end_tile_)) {
      if (first_group_ + 32 > params_.problem.batch) return {};
      step();
    }
    const int holder = __popc(__ballot_sync(kAllLanes, number >= end_tile_));
    const auto held = [&](int value) { return __shfl_sync(kAllLanes, value, holder); };
    const int rows = held(rows_);
    const int index = number - (held(end_tile_) - params_.tiling.count(rows));
    Tile tile = params_.tiling.tile(first_group_ + holder, held(end_row_) - rows, rows, index);
    if (tile.batch == params_.problem.batch) tile.blocks = 0;
    return tile;
  }

 private:
  static TW_DEVICE int last(int value) { return __shfl_sync(kAllLanes, value, 31); }

  /// Lanes below the distance get their own value back.
  static TW_DEVICE int from_below(int value, int distance) {
    return __shfl_up_sync(kAllLanes, value, distance);
  }

  [[nodiscard]] TW_DEVICE int offset(int first_group) const {
    return params_.problem.groups().end_of(first_group + lane_index(), damage_);
  }

  TW_DEVICE void step() {
    const int first_row = last(end_row_);
    const int first_tile = last(end_tile_);
    first_group_ += 32;
    end_row_ = ahead_;
    ahead_ = offset(first_group_ + 32);
    const int previous_end = from_below(end_row_, 1);
    rows_ = max(end_row_ - (lane_index() == 0 ? first_row : previous_end), 0);
    if (damage_.touches(first_group_ + lane_index())) rows_ = 0;
    end_tile_ = params_.tiling.count(rows_);
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int below = from_below(end_tile_, distance);
      if (lane_index() >= distance) end_tile_ += below;
    }
    end_tile_ += first_tile;
  }

  const Params& params_;
  Damage damage_;
  int ahead_;  ///< This lane's offset after the next step.
  int first_group_ = -32;
  int rows_ = 0, end_row_ = 0, end_tile_ = 0;
};

/// For a whole warp, while the previous kernel runs. That may yet change the offsets of groups.
TW_DEVICE Tile guess_first_tile(const Params& params) {
  return params.problem.grouped ? GroupWalk(params).find(worker_index(params))
                                : barriers().wait_for_tile(0);
}

/// For the schedulers' warps, which share the rows out.
TW_DEVICE void poison_rows(const Params& params, Range rows) {
  const Matrix& out = params.problem.out;
  const int bytes = size_of(out.dtype);
  TW_NO_UNROLL for (int row = rows.begin + worker_index(params); row < rows.end;
                    row += params.workers) {
    TW_NO_UNROLL for (int column = lane_index(); column < params.problem.out_columns();
                      column += 32) {
      auto* value = static_cast<std::uint8_t*>(out.data) + (out.offset(0, row, column) * bytes);
      TW_NO_UNROLL for (int i = 0; i < bytes; ++i) value[i] = nan_bits(bytes) >> (8 * i);
    }
  }
}

/// Tiles differ in height, so a worker claims its next one only when it is about to need it. That
/// also keeps neighbouring tiles close in time, and their operands in L2.
TW_DEVICE void schedule_groups(const Params& params) {
  if (cta_rank(params) != 0) return;
  const TileCounter claims(*params.claims, params.token, params.workers);
  ptx::pdl_wait();
  ptx::invalidate_l1();  // The loaders have looked at the offsets.

  const Boundaries groups = params.problem.groups();
  const Damage damage = params.problem.checks_offsets() ? warp_find_damage(groups) : Damage{};
  GroupWalk walk(params, damage);
  int n = 0;
  for (int number = worker_index(params);; number = claims.next()) {
    const Tile tile = walk.find(number);
    if (lane_index() == 0) barriers().publish(n, tile, params.shape.cluster);
    if (n == 0) {
      claims.open();
      claims.join();
    }
    if (tile.rows == 0) break;
    barriers().wanted.wait(n++ % 2);
  }
  claims.leave();
  if (damage.exists()) [[unlikely]] {
    poison_rows(params, groups.rows_of(damage.first, damage));
  }
  barriers().wait_for_readers(n);
}

}  // namespace tilewright::cuda::hopper_gemm
