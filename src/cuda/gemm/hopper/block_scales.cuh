// Brings a thread the block scales of its rows and columns. Shared memory has no room for them, so
// lanes that need the same scales each fetch those of other blocks, and hand them round.
#pragma once

#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class BlockScales {
 public:
  /// Blocks whose scales are fetched together. They last longer than a load takes.
  static constexpr int kBlocks = C.notice();

  TW_DEVICE BlockScales(const Params& params, Seat<C> seat) : params_(params), seat_(seat) {
    open_next_tile();
  }

  TW_DEVICE void open_next_tile() {
    const GemmProblem& problem = params_.problem;
    const Tile& tile = barriers().wait_for_tile(tiles_++);
    last_row_ = uniform(tile.rows) - 1;
    last_block_ = uniform(tile.blocks) - 1;
    if (last_block_ < 0) return;
    const auto start = [&](const OperandScale& scale, int line) {
      return scale.address(uniform(tile.batch), uniform(line), uniform(tile.first_block));
    };
    // Only a gate in halves gives the even and the odd runs of 32 columns different blocks of b.
    const int column = min(first_column(params_, tile), problem.columns - 1);
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    a_ = start(problem.a_scale, tile.row);
    even_ = start(problem.b_scale, halves ? column / 2 : column);
    odd_ = start(problem.b_scale, halves ? problem.up_column(column / 2) : column);
    fetch(0);
  }

  /// To the blocks that start here. With a tile's last ones, it fetches the next tile's first.
  TW_DEVICE void move_to(int first) {
    current_ = next_;
    first + kBlocks <= last_block_ ? fetch(first + kBlocks) : open_next_tile();
  }

  /// By the row's half, and by whether a run of columns is even or odd.
  TW_DEVICE void get(int turn, int slab, float (&factors)[2][2]) const {
    const float columns[2] = {__shfl_sync(kAllLanes, current_.b, turn),
                              __shfl_sync(kAllLanes, current_.b, 16 + turn)};
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const float (&held)[kFours] = current_.a[slab][half];
      const float row = __shfl_sync(kAllLanes, turn < 4 ? held[0] : held[kFours - 1], turn, 4);
      TW_UNROLL for (int run = 0; run < 2; ++run) factors[half][run] = row * columns[run];
    }
  }

 private:
  static constexpr int kFours = kBlocks / 4;
  static constexpr int kSlabs = C.small ? 1 : 2;

  /// Four lanes share a row, and the whole warp shares its columns.
  struct Values {
    float a[kSlabs][2][kFours], b;
  };

  /// The host has made sure that offsets within a tile fit 32 bits.
  [[nodiscard]] TW_DEVICE float load(const OperandScale& scale, const float* start, int line,
                                     int block) const {
    const auto depth = static_cast<int>(scale.depth);
    const int offset = (line * static_cast<int>(scale.line)) + (min(block, last_block_) * depth);
    return ptx::load_or(start + offset, depth != 0, 1.0F);
  }

  TW_DEVICE void fetch(int first) {
    const GemmProblem& problem = params_.problem;
    const int lane = ptx::fresh_lane_index();
    next_.b = load(problem.b_scale, lane < 16 ? even_ : odd_, 0, first + (lane & (kBlocks - 1)));
    TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = min(seat_.strip_row(2 * slab, 0) + fragment_row(lane, half), last_row_);
        TW_UNROLL for (int four = 0; four < kFours; ++four) {
          next_.a[slab][half][four] =
              load(problem.a_scale, a_, row, first + (4 * four) + (lane & 3));
        }
      }
    }
  }

  const Params& params_;
  Seat<C> seat_;
  unsigned tiles_ = 0;
  int last_row_, last_block_;
  const float *a_, *even_, *odd_;
  Values current_, next_;
};

}  // namespace tilewright::cuda::hopper_gemm
