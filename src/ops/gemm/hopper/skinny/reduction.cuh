// Brings a tile's sums together. Under split-K the cluster's CTAs own the warps' columns in
// turn. The other splits store their sums straight into the owner's shared memory, thread to
// thread, and it adds them in a fixed order. Every owner gets all the sums of squares.
#pragma once

#include "cuda/ptx/dsmem.cuh"
#include "ops/gemm/hopper/skinny/sums.cuh"

namespace tilewright::cuda::skinny_gemm {

template <Config C>
class Reduction {
 public:
  TW_DEVICE Reduction(const Params& params, int warp)
      : params_(params), splits_(params.splits), warp_(warp) {}

  [[nodiscard]] TW_DEVICE bool owns() const { return owner() == split_index(); }

  /// Afterwards a warp that owns() has whole products, and squares_of() is ready for it.
  TW_DEVICE void run(Sums<C.rows>& sums) const {
    const bool normalises = params_.problem.norm.exists();
    if (!C.narrow && normalises) {
      TW_UNROLL for (float& squares : sums.squares) {
        squares = sum_across_row(squares);
        squares += __shfl_xor_sync(kAllLanes, squares, 4);
      }
    }
    if (splits_ > 1) {
      send(sums);
      if (owns()) receive(sums);
    } else if (normalises && C.narrow) {
      barriers().sums.wait(0);  // For the NormLoader.
    } else if (normalises) {
      TW_UNROLL for (int i = 0; i < C.rows / 16; ++i) {
        if (threadIdx.x % 8 == 0) squares()[sums.row_of_squares(i)] = sums.squares[i];
      }
      ptx::named_sync(1, kWarpgroupThreads);
    }
  }

  /// Of the rows of a thread's accumulators.
  TW_DEVICE void squares_of(float (&totals)[C.rows / 4]) const {
    TW_UNROLL for (float& total : totals) total = 0.0F;
    const float* from = squares() + fragment_column(lane_index(), 0);
    _Pragma("unroll 2") for (int split = 0; split < splits_; ++split, from += C.rows) {
      TW_UNROLL for (int i = 0; i < C.rows / 4; i += 2) {
        const auto two = *reinterpret_cast<const float2*>(from + (4 * i));
        totals[i] += two.x;
        totals[i + 1] += two.y;
      }
    }
  }

 private:
  static constexpr int kVectors = C.rows / 8;  ///< Of four floats, in each thread.
  static constexpr int kWarpFloats = 4 * 32 * kVectors;

  [[nodiscard]] TW_DEVICE int warps() const { return C.consumer_warps(params_); }
  [[nodiscard]] TW_DEVICE int over_splits(int count) const { return count >> (__ffs(splits_) - 1); }
  [[nodiscard]] TW_DEVICE int owner() const { return warp_ & (splits_ - 1); }
  [[nodiscard]] TW_DEVICE float* squares() const { return gathered_sums(params_); }
  /// Where the n-th of the other splits puts this thread's first vector, from squares().
  [[nodiscard]] TW_DEVICE int place(int n) const {
    const int earlier = (over_splits(warp_) * (splits_ - 1)) + n;
    return (splits_ * C.rows) + (earlier * kWarpFloats) + (4 * lane_index());
  }

  TW_DEVICE void send(const Sums<C.rows>& sums) const {
    if (!owns()) {
      const ptx::RemoteBuffer to(squares(), barriers().sums, owner());
      const int first = place((split_index() - owner() - 1) & (splits_ - 1));
      TW_UNROLL for (int i = 0; i < kVectors; ++i) {
        const float* four = sums.products.values + (4 * i);
        to.store(first + (4 * 32 * i), float4{four[0], four[1], four[2], four[3]});
      }
    }
    const auto rank = static_cast<int>(threadIdx.x % 8);
    if (C.narrow || !params_.problem.norm.exists() || rank >= min(splits_, 4)) return;
    const ptx::RemoteBuffer to(squares(), barriers().sums, rank);
    TW_UNROLL for (int i = 0; i < C.rows / 16; ++i) {
      to.store((split_index() * C.rows) + sums.row_of_squares(i), sums.squares[i]);
    }
  }

  TW_DEVICE void receive(Sums<C.rows>& sums) const {
    const int owned = over_splits(warps() - split_index() + splits_ - 1);
    const int floats =
        (owned * (splits_ - 1) * kWarpFloats) +
        (params_.problem.norm.exists() ? splits_ * (C.narrow ? kMaxNarrowNormRows : C.rows) : 0);
    if (warp_ == split_index() && lane_index() == 0) barriers().sums.arrive_expecting(4 * floats);
    const auto* from = reinterpret_cast<const float4*>(squares() + place(0));
    barriers().sums.wait(0);
    TW_NO_UNROLL for (int n = 1; n < splits_; ++n, from += kWarpFloats / 4) {
      TW_UNROLL for (int i = 0; i < kVectors; ++i) {
        const float4 four = from[32 * i];
        const float terms[4] = {four.x, four.y, four.z, four.w};
        TW_UNROLL for (int j = 0; j < 4; ++j) sums.products.values[(4 * i) + j] += terms[j];
      }
    }
  }

  const Params& params_;
  int splits_, warp_;
};

}  // namespace tilewright::cuda::skinny_gemm
