// The main loop for fp8. Tensor cores keep only about 14 bits of an fp8 sum, so each block of 128
// is summed from zero and then added to the total in fp32, which is also where its scales apply.
// One consumer adds while the other multiplies.
#pragma once

#include "cuda/gemm/hopper/seat.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda::hopper_gemm {

/// The block scales of a thread's rows and columns. The four lanes that share a row fetch four
/// blocks' worth at once, four blocks ahead, and hand them round.
template <Config C, int Slabs>
class BlockScales {
 public:
  TW_DEVICE BlockScales(const Params& params, const Tile& tile, Seat<C> seat)
      : params_(params), tile_(tile), seat_(seat) {
    fetch(0);
  }

  TW_DEVICE void move_to(int block) {
    if (block % 4 != 0) return;
    current_ = next_;
    fetch(block + 4);
  }

  /// By the row's half, and by whether a run of 32 columns is even or odd.
  TW_DEVICE void get(int block, int slab, float (&factors)[2][2]) const {
    const auto pick = [&](float value) { return __shfl_sync(kAllLanes, value, block % 4, 4); };
    const float columns[2] = {pick(current_.b[0]), pick(current_.b[1])};
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const float row = pick(current_.a[slab][half]);
      TW_UNROLL for (int run = 0; run < 2; ++run) factors[half][run] = row * columns[run];
    }
  }

 private:
  struct Values {
    float a[Slabs][2], b[2];
  };

  TW_DEVICE void fetch(int first) {
    const GemmProblem& problem = params_.problem;
    const int lane = ptx::fresh_lane_index();
    const int block = tile_.first_block + min(first + (lane % 4), tile_.blocks - 1);
    const auto load = [&](const OperandScale& scale, int line) {
      return scale.varies_with_depth() ? scale.at(tile_.batch, line, block) : 1.0F;
    };
    TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = seat_.strip_row(2 * slab, 0) + fragment_row(lane, half);
        next_.a[slab][half] = load(problem.a_scale, tile_.row + min(row, tile_.rows - 1));
      }
    }
    // Only a gate in halves gives the even and the odd runs different blocks of b.
    const int column = min(first_column(params_, tile_), problem.columns - 1);
    const bool halves = problem.gate.layout == Gate::Layout::kHalves;
    next_.b[0] = load(problem.b_scale, halves ? column / 2 : column);
    next_.b[1] = load(problem.b_scale, halves ? problem.up_column(column / 2) : column);
  }

  const Params& params_;
  const Tile& tile_;
  Seat<C> seat_;
  Values current_, next_;
};

template <Config C>
class Float8Multiplier {
 public:
  TW_DEVICE Float8Multiplier(const Params& params, Seat<C> seat)
      : params_(params), seat_(seat), stages_(params) {}

  TW_DEVICE void run(const Tile& tile, Sums<C>& sums) {
    const bool a_is_e4m3 = params_.problem.a.dtype == DType::kFloat8E4M3;
    const bool b_is_e4m3 = params_.problem.b.dtype == DType::kFloat8E4M3;
    sums = {};
    if (seat_.row(0) >= uniform(tile.rows)) {
      stand_by(uniform(tile.blocks));
    } else if (a_is_e4m3) {
      b_is_e4m3 ? fit<true, true>(tile, sums) : fit<true, false>(tile, sums);
    } else {
      b_is_e4m3 ? fit<false, true>(tile, sums) : fit<false, false>(tile, sums);
    }
  }

 private:
  /// Of a slab: the 64 rows that one wgmma covers.
  static constexpr int kColumns = C.small ? kPiece : 2 * kPiece;

  template <bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void fit(const Tile& tile, Sums<C>& sums) {
    if constexpr (!C.small) {
      if (seat_.row(2) < uniform(tile.rows)) return loop<2, AIsE4M3, BIsE4M3>(tile, sums);
    }
    loop<1, AIsE4M3, BIsE4M3>(tile, sums);
  }

  template <int Slabs, bool AIsE4M3, bool BIsE4M3>
  TW_DEVICE void loop(const Tile& tile, Sums<C>& sums) {
    BlockScales<C, Slabs> scales(params_, tile, seat_);
    const int blocks = uniform(tile.blocks);
    TW_NO_UNROLL for (int block = 0; block < blocks; ++block) {
      const Descriptor b(stages_.b() + (seat_.column(0) * kPanelRowBytes), kPieceBytes);
      stages_.wait_until_full();
      TW_UNROLL for (int slab = 0; slab < Slabs; ++slab) {
        const Descriptor a(stages_.a() + (seat_.row(2 * slab) * kPanelRowBytes), kPieceBytes);
        Accumulator<kColumns> product;
        ptx::discard(product.values);
        ptx::wgmma_fence();
        TW_UNROLL for (int step = 0; step < 4; ++step) {
          ptx::Wgmma<kColumns>::template issue_float8<AIsE4M3, BIsE4M3>(
              product.values, a.at(32 * step), b.at(32 * step), step > 0);
        }
        ptx::wgmma_commit();

        if (slab == 0) scales.move_to(block);
        float factors[2][2];
        scales.get(block, slab, factors);
        finish<0>(product);
        if (slab == Slabs - 1) stages_.release(stages_.slot(), seat_.warp);
        product.for_each([&](float value, int half, int i) {
          sums.at(half, (slab * product.kPerRow) + i) += value * factors[half][i / 8 % 2];
        });
      }
      stages_.advance();
    }
  }

  /// The tile has too few rows for this consumer.
  TW_DEVICE void stand_by(int blocks) {
    TW_NO_UNROLL for (int block = 0; block < blocks; ++block) {
      stages_.wait_until_full();
      // With no wgmma to hold them together, a slow warp could miss a whole lap of the ring.
      ptx::named_sync(1 + seat_.consumer, kWarpgroupThreads);
      stages_.release(stages_.slot(), seat_.warp);
      stages_.advance();
    }
  }

  const Params& params_;
  Seat<C> seat_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
