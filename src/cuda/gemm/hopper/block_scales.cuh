// Brings a thread the block scales of its rows and columns. Shared memory has no room for them, so
// the four lanes that share a row each fetch one of the next four blocks' scales, and hand it
// round.
#pragma once

#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class BlockScales {
 public:
  TW_DEVICE BlockScales(const Params& params, Seat<C> seat) : params_(params), seat_(seat) {
    open_next_tile();
  }

  TW_DEVICE void open_next_tile() {
    const GemmProblem& problem = params_.problem;
    const Tile& tile = barriers().wait_for_tile(tiles_++);
    last_row_ = uniform(tile.rows) - 1;
    last_block_ = uniform(tile.blocks) - 1;
    const auto start = [&](const OperandScale& scale, int line) {
      return scale.address(uniform(tile.batch), uniform(line), uniform(tile.first_block));
    };
    // Only a gate in halves gives the even and the odd runs of 32 columns different blocks of b.
    const int column = min(first_column(params_, tile), problem.columns - 1);
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    a_ = start(problem.a_scale, tile.row);
    b_[0] = start(problem.b_scale, halves ? column / 2 : column);
    b_[1] = start(problem.b_scale, halves ? problem.up_column(column / 2) : column);
    fetch(0);
    warm_up();
  }

  /// To the four blocks from this one on.
  TW_DEVICE void move_to(int first) {
    current_ = next_;
    first + 4 <= last_block_ ? fetch(first + 4) : open_next_tile();
  }

  /// By the row's half, and by whether a run of columns is even or odd.
  TW_DEVICE void get(int turn, int slab, float (&factors)[2][2]) const {
    const auto pick = [&](float value) { return __shfl_sync(kAllLanes, value, turn, 4); };
    const float columns[2] = {pick(current_.b[0]), pick(current_.b[1])};
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const float row = pick(current_.a[slab][half]);
      TW_UNROLL for (int run = 0; run < 2; ++run) factors[half][run] = row * columns[run];
    }
  }

 private:
  static constexpr int kSlabs = C.small ? 1 : 2;

  struct Values {
    float a[kSlabs][2], b[2];
  };

  /// Four blocks of a small tile pass sooner than a miss in L2.
  TW_DEVICE void warm_up() const {
    const OperandScale& a = params_.problem.a_scale;
    const OperandScale& b = params_.problem.b_scale;
    const int lane = ptx::fresh_lane_index();
    const int row = min(seat_.strip_row(0, 0) + (lane / 2), last_row_);
    const int block = min(lane % 2 == 0 ? 16 : 32, last_block_);
    if (a.depth == 0 || b.depth == 0 || last_block_ < 4) return;
    ptx::prefetch(a_ + (row * static_cast<int>(a.line)) + (block * static_cast<int>(a.depth)));
    ptx::prefetch(b_[0] + (min((32 * seat_.warp) + lane, last_block_) * static_cast<int>(b.depth)));
  }

  /// The host has made sure that offsets within a tile fit 32 bits.
  TW_DEVICE void fetch(int first) {
    const OperandScale& a = params_.problem.a_scale;
    const OperandScale& b = params_.problem.b_scale;
    const int lane = ptx::fresh_lane_index();
    const int block = min(first + (lane & 3), last_block_);
    const auto load = [&](const float* start, int line_offset, int depth_stride) {
      const bool exists = depth_stride != 0 && last_block_ >= 0;
      return ptx::load_or(start + (line_offset + (block * depth_stride)), exists, 1.0F);
    };
    TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = min(seat_.strip_row(2 * slab, 0) + fragment_row(lane, half), last_row_);
        next_.a[slab][half] = load(a_, row * static_cast<int>(a.line), static_cast<int>(a.depth));
      }
    }
    TW_UNROLL for (int run = 0; run < 2; ++run) next_.b[run] =
        load(b_[run], 0, static_cast<int>(b.depth));
  }

  const Params& params_;
  Seat<C> seat_;
  unsigned tiles_ = 0;
  int last_row_, last_block_;
  const float* a_;
  const float* b_[2];
  Values current_, next_;
};

}  // namespace tilewright::cuda::hopper_gemm
