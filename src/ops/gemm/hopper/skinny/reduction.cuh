// Brings a tile's sums together. Under split-K the cluster's CTAs own the four warps' columns in
// turn. The other splits store their sums straight into the owner's shared memory, thread to
// thread, and it adds them in a fixed order. Every owner gets all the sums of squares.
#pragma once

#include "cuda/ptx/dsmem.cuh"
#include "ops/gemm/hopper/skinny/mainloop.cuh"

namespace tilewright::cuda::skinny_gemm {

template <int Rows>
class Reduction {
 public:
  TW_DEVICE Reduction(const Params& params, int warp)
      : params_(params), splits_(params.splits), warp_(warp) {}

  [[nodiscard]] TW_DEVICE bool owns() const { return owner() == split_index(); }

  /// Afterwards a warp that owns() has whole products, and squares_of() is ready for it.
  TW_DEVICE void run(Sums<Rows>& sums) const {
    const bool normalises = params_.problem.norm.exists();
    if (normalises) {
      TW_UNROLL for (float& squares : sums.squares) {
        squares = sum_across_row(squares);
        squares += __shfl_xor_sync(kAllLanes, squares, 4);
      }
    }
    if (splits_ > 1) {
      send(sums);
      if (owns()) receive(sums);
    } else if (normalises) {
      TW_UNROLL for (int i = 0; i < Rows / 16; ++i) {
        if (threadIdx.x % 8 == 0) squares()[Sums<Rows>::row_of_squares(i)] = sums.squares[i];
      }
      ptx::named_sync(1, kConsumerThreads);
    }
  }

  /// Of the rows of a thread's accumulators.
  TW_DEVICE void squares_of(float (&totals)[Rows / 4]) const {
    TW_UNROLL for (float& total : totals) total = 0.0F;
    const float* from = squares() + fragment_column(lane_index(), 0);
    _Pragma("unroll 2") for (int split = 0; split < splits_; ++split, from += Rows) {
      TW_UNROLL for (int i = 0; i < Rows / 4; i += 2) {
        const auto two = *reinterpret_cast<const float2*>(from + (4 * i));
        totals[i] += two.x;
        totals[i + 1] += two.y;
      }
    }
  }

 private:
  static constexpr int kVectors = Rows / 8;  ///< Of four floats, in each thread.
  static constexpr int kWarpFloats = 4 * 32 * kVectors;

  [[nodiscard]] TW_DEVICE int owner() const { return warp_ & (splits_ - 1); }
  [[nodiscard]] TW_DEVICE float* squares() const {
    return reinterpret_cast<float*>(shared_memory() + params_.shared.sums_start);
  }
  /// Where the n-th of the other splits puts this thread's first vector, from squares().
  [[nodiscard]] TW_DEVICE int place(int n) const {
    const int nth_owned = splits_ == 2 ? warp_ / 2 : 0;
    return (splits_ * Rows) + ((nth_owned + n) * kWarpFloats) + (4 * lane_index());
  }

  TW_DEVICE void send(const Sums<Rows>& sums) const {
    if (!owns()) {
      const ptx::RemoteBuffer to(squares(), barriers().sums, owner());
      const int first = place((split_index() - owner() - 1) & (splits_ - 1));
      TW_UNROLL for (int i = 0; i < kVectors; ++i) {
        const float* four = sums.products.values + (4 * i);
        to.store(first + (4 * 32 * i), float4{four[0], four[1], four[2], four[3]});
      }
    }
    const auto rank = static_cast<int>(threadIdx.x % 8);
    if (!params_.problem.norm.exists() || rank >= min(splits_, 4)) return;
    const ptx::RemoteBuffer to(squares(), barriers().sums, rank);
    TW_UNROLL for (int i = 0; i < Rows / 16; ++i) {
      to.store((split_index() * Rows) + Sums<Rows>::row_of_squares(i), sums.squares[i]);
    }
  }

  TW_DEVICE void receive(Sums<Rows>& sums) const {
    const int floats = ((splits_ == 2 ? 2 : splits_ - 1) * kWarpFloats) +
                       (params_.problem.norm.exists() ? splits_ * Rows : 0);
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
