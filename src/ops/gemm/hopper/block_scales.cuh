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
      : params_(params), warp_tile_(warp_tile) {
    open_next_tile();
  }

  /// Waits until the scheduler has published the next tile, and fetches its first scales.
  TW_DEVICE void open_next_tile() {
    const GemmProblem& problem = params_.problem;
    if (!has_block_scales(problem)) return;
    const Tile& tile = barriers().wait_for_tile(tiles_++);
    last_row_ = uniform(tile.rows) - 1;
    last_k_block_ = uniform(tile.k_blocks) - 1;
    if (last_k_block_ < 0) return;
    const auto start = [&](const OperandScale& scale, int mn) {
      return scale.address(uniform(tile.batch), uniform(mn), uniform(tile.first_k_block));
    };
    const int column = min(first_column(params_, tile), problem.columns - 1);
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    a_ = start(problem.a_scale, tile.row);
    even_ = start(problem.b_scale, halves ? column / 2 : column);
    const int later = C.wide ? min(column + kScaleBlock, problem.columns - 1) : column;
    odd_ = start(problem.b_scale, halves ? problem.up_column(column / 2) : later);
    ptx::pdl_wait();
    fetch(0);
  }

  /// The scales that were last fetched.
  template <int Runs>
  TW_DEVICE Fetched<Runs> take() {
    if constexpr (C.narrow_scales()) decode();
    Fetched<Runs> fetched{.b = next_.b};
    TW_UNROLL for (int four = 0; four < kFours; ++four) {
      // Each lane of a large kernel has fetched the very scale of b that it needs.
      const float b = Runs > 1      ? 1.0F
                      : kFours == 1 ? next_.b
                                    : __shfl_sync(kAllLanes, next_.b,
                                                  (4 * four) + (ptx::fresh_lane_index() & 3));
      TW_UNROLL for (int row = 0; row < 2 * kSlabs; ++row) {
        const bool is_later = C.wide && row >= 2;
        fetched.a[row / 2][row % 2][four] =
            next_.a[is_later ? 0 : row / 2][row % 2][four] * (is_later ? next_later_b_ : b);
      }
    }
    return fetched;
  }

  /// Starts to load the scales of the kFetched k-blocks from `first` on.
  TW_DEVICE void fetch(int first) {
    const GemmProblem& problem = params_.problem;
    const int lane = ptx::fresh_lane_index();
    const int own_k_block = first + (lane & (kFetched - 1));
    next_.b = load(problem.b_scale, C.wide || lane < 16 ? even_ : odd_, 0, own_k_block);
    if constexpr (C.wide) next_later_b_ = load(problem.b_scale, odd_, 0, own_k_block);
    TW_UNROLL for (int slab = 0; slab < (C.wide ? 1 : kSlabs); ++slab) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = min(warp_tile_.warp_row(2 * slab, 0) + fragment_row(lane, half), last_row_);
        TW_UNROLL for (int four = 0; four < kFours; ++four) {
          next_.a[slab][half][four] =
              load(problem.a_scale, a_, row, first + (4 * four) + (lane & 3));
        }
      }
    }
  }

 private:
  /// 0 for a scale that does not vary with K: that is left to the epilogue, and reads as 1.
  static TW_DEVICE int bytes_of(const OperandScale& scale) {
    return static_cast<int>(scale.k) != 0 ? scale.bytes : 0;
  }

  /// The bits as they are stored. The host has made sure that offsets within a tile fit 32 bits.
  [[nodiscard]] TW_DEVICE float load(const OperandScale& scale, const std::byte* start, int mn,
                                     int k_block) const {
    const auto k = static_cast<int>(scale.k);
    const int offset = (mn * static_cast<int>(scale.mn)) + (min(k_block, last_k_block_) * k);
    if constexpr (C.narrow_scales()) {
      return ptx::load_bits_or(start + (std::int64_t{offset} * scale.bytes), bytes_of(scale), 1.0F);
    }
    return ptx::load_or(reinterpret_cast<const float*>(start) + offset, k != 0, 1.0F);
  }

  /// Widens bf16 or e8m0. It is apart from the loads, so that nothing waits for them too early.
  TW_DEVICE void decode() {
    const auto widen = [](float& value, const OperandScale& scale) {
      value = decode_scale(__float_as_uint(value), bytes_of(scale));
    };
    widen(next_.b, params_.problem.b_scale);
    TW_UNROLL for (int i = 0; i < kSlabs * 2 * kFours; ++i) {
      widen(next_.a[i / kFours / 2][i / kFours % 2][i % kFours], params_.problem.a_scale);
    }
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  unsigned tiles_ = 0;
  int last_row_, last_k_block_;
  const std::byte *a_, *even_, *odd_;
  Fetched<2> next_;
  float next_later_b_;  ///< In a wide tile, for its second 128 columns.
};

}  // namespace tilewright::cuda::hopper_gemm
