// Finds a grouped GEMM's tiles by their numbers, on the device: the host never reads an offset.
#pragma once

#include "core/boundaries.h"
#include "cuda/tile/fragment.cuh"
#include "ops/gemm/schedule/tiling.h"

namespace tilewright::cuda::gemm_schedule {

/// Each lane holds one of 32 consecutive groups, and the rows past the last offset count as one
/// more. Groups beside a wrong offset, which `damage` names, have no tiles. `Params` has a
/// GemmProblem `problem` and a Tiling `tiling`.
template <class Params>
class GroupWalk {
 public:
  explicit TW_DEVICE GroupWalk(const Params& params, Damage damage = {})
      : params_(params), damage_(damage), ahead_(offset(0)) {}

  /// For a whole warp. Numbers must not fall. The tile has no rows if the number is past the last.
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
    if (tile.batch == params_.problem.batch) tile.k_blocks = 0;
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

  /// Moves to the next 32 groups. A prefix sum of their tile counts gives each its last number.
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

}  // namespace tilewright::cuda::gemm_schedule
