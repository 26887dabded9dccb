// Brings a thread the block scales of its rows and columns. Shared memory has no room for them, so
// lanes that need the same scales each fetch those of other k-blocks, and trade them by shuffles.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/load.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

/// What a thread multiplies one k-block's partials by. Only a gate in halves has two `Runs`: its
/// even and odd runs of 32 columns are gates and ups, which lie in different scale blocks of b.
/// With one run, b's scale is already in the rows'.
template <int Runs>
struct Scales {
  float of_rows[2][2];  ///< By slab, the 64 rows of one wgmma, and by half.
  float of_runs[Runs];

  [[nodiscard]] TW_DEVICE float at(int slab, int half, int i) const {
    return Runs == 1 ? of_rows[slab][half] : of_rows[slab][half] * of_runs[i / 8 % Runs];
  }
};

template <Config C>
class BlockScales {
 public:
  /// k-blocks whose scales are fetched together. Their MMAs last longer than a load takes.
  static constexpr int kFetched = C.lookahead();

  static constexpr int kFours = kFetched / 4;
  static constexpr int kSlabs = C.small() ? 1 : 2;

  /// Each of a row's four lanes holds a's scales of every fourth k-block. The whole warp shares
  /// b's: its halves hold those of the two runs.
  template <int Runs>
  struct Fetched {
    float a[kSlabs][2][kFours], b;

    template <int Slabs>
    [[nodiscard]] TW_DEVICE Scales<Runs> of(int nth) const {
      Scales<Runs> scales;
      TW_UNROLL for (int row = 0; row < 2 * Slabs; ++row) {
        const float early = a[row / 2][row % 2][0];
        const float late = a[row / 2][row % 2][kFours - 1];
        scales.of_rows[row / 2][row % 2] = __shfl_sync(kAllLanes, nth < 4 ? early : late, nth, 4);
      }
      if constexpr (Runs > 1) {
        TW_UNROLL for (int run = 0; run < Runs; ++run) {
          scales.of_runs[run] = __shfl_sync(kAllLanes, b, (16 * run) + nth);
        }
      }
      return scales;
    }
  };

  TW_DEVICE BlockScales(const Params& params, WarpTile<C> warp_tile)
      : params_(params),
        warp_tile_(warp_tile),
        a_step_(uniform(static_cast<int>(params.problem.a_scale.k))),
        b_step_(uniform(static_cast<int>(params.problem.b_scale.k))) {
    open_next_tile();
  }

  /// Waits until the scheduler has published the next tile, and fetches its first scales.
  TW_DEVICE void open_next_tile() {
    const GemmProblem& problem = params_.problem;
    if (!has_block_scales(problem)) return;
    const Tile& tile = barriers().wait_for_tile(tiles_++);
    const int k_blocks = uniform(tile.k_blocks);
    if (k_blocks == 0) return;
    const int lane = ptx::fresh_lane_index();
    const int own_of_a = lane & 3;
    const int own_of_b = lane & (kFetched - 1);
    TW_UNROLL for (int i = 0; i < kRows; ++i) {
      const int row = warp_tile_.warp_row(i / 2 * 2, 0) + fragment_row(lane, i % 2);
      rows_[i] = problem.a_scale.address(tile.batch, tile.row + min(row, tile.rows - 1),
                                         tile.first_k_block + own_of_a);
    }
    const int column = min(first_column(params_, tile), problem.columns - 1);
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    const int next_block = C.wide ? min(column + kScaleBlock, problem.columns - 1) : column;
    TW_UNROLL for (int i = 0; i < kColumns; ++i) {
      const bool is_later = C.wide ? i == 1 : lane >= 16;
      const int own = halves ? (is_later ? problem.up_column(column / 2) : column / 2)
                             : (is_later ? next_block : column);
      columns_[i] = problem.b_scale.address(tile.batch, own, tile.first_k_block + own_of_b);
    }
    // A scale that does not vary with K is left to the epilogue, and reads as 1.
    left_of_a_ = problem.a_scale.varies_with_k() ? k_blocks - own_of_a : 0;
    left_of_b_ = problem.b_scale.varies_with_k() ? k_blocks - own_of_b : 0;
    ptx::pdl_wait();
    fetch();
  }

  /// The scales that were last fetched.
  template <int Runs>
  TW_DEVICE Fetched<Runs> take() {
    if constexpr (C.narrow_scales()) decode();
    Fetched<Runs> fetched{.b = of_columns_[0]};
    TW_UNROLL for (int four = 0; four < kFours; ++four) {
      TW_UNROLL for (int row = 0; row < 2 * kSlabs; ++row) {
        // Each lane of a large kernel has fetched the very scale of b that it needs.
        float b = Runs > 1 ? 1.0F : of_columns_[C.wide ? row / 2 : 0];
        if (Runs == 1 && kFours > 1)
          b = __shfl_sync(kAllLanes, b, (4 * four) + (ptx::fresh_lane_index() & 3));
        fetched.a[row / 2][row % 2][four] = of_rows_[row % kRows][four] * b;
      }
    }
    return fetched;
  }

  /// Starts to load the scales of the tile's next kFetched k-blocks.
  TW_DEVICE void fetch() {
    const GemmProblem& problem = params_.problem;
    TW_UNROLL for (int i = 0; i < kColumns; ++i) {
      of_columns_[i] = load(problem.b_scale, columns_[i], kFetched * b_step_, left_of_b_ > 0);
    }
    left_of_b_ -= kFetched;
    TW_UNROLL for (int four = 0; four < kFours; ++four, left_of_a_ -= 4) {
      TW_UNROLL for (int i = 0; i < kRows; ++i) {
        of_rows_[i][four] = load(problem.a_scale, rows_[i], 4 * a_step_, left_of_a_ > 0);
      }
    }
  }

 private:
  /// A thread's. A wide tile's slabs have the same rows, but other scale blocks of b.
  static constexpr int kRows = C.wide ? 2 : 2 * kSlabs;
  static constexpr int kColumns = C.wide ? 2 : 1;

  /// The bits as they are stored, or 1. It moves the address on by so many values.
  static TW_DEVICE float load(const OperandScale& scale, const std::byte*& address, int step,
                              bool exists) {
    const std::byte* from = address;
    address += std::int64_t{step} * (C.narrow_scales() ? scale.bytes : 4);
    if constexpr (C.narrow_scales()) return ptx::load_bits_or(from, exists ? scale.bytes : 0, 1.0F);
    return ptx::load_or(reinterpret_cast<const float*>(from), exists, 1.0F);
  }

  /// Widens bf16 or e8m0. It is apart from the loads, so that nothing waits for them too early.
  TW_DEVICE void decode() {
    const auto widen = [](float& value, const OperandScale& scale) {
      value = decode_scale(__float_as_uint(value), scale.varies_with_k() ? scale.bytes : 0);
    };
    widen(of_columns_[0], params_.problem.b_scale);
    TW_UNROLL for (int i = 0; i < kRows * kFours; ++i) {
      widen(of_rows_[i / kFours][i % kFours], params_.problem.a_scale);
    }
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  int a_step_, b_step_;  ///< From one k-block's scales to the next's.
  unsigned tiles_ = 0;
  // The lane's next scales, and the k-blocks from theirs to the tile's end.
  const std::byte *rows_[kRows], *columns_[kColumns];
  int left_of_a_, left_of_b_;
  float of_rows_[kRows][kFours], of_columns_[kColumns];  ///< As they were fetched.
};

}  // namespace tilewright::cuda::hopper_gemm
