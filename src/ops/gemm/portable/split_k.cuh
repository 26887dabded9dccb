// The portable split-K reduction, always in the same order. The last split adds the others' sums to
// its own. CTAs start in the grid's order, so those that it waits for are already running.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/tile/flag.cuh"
#include "ops/gemm/portable/epilogue.cuh"

namespace tilewright::cuda::portable_gemm {

TW_DEVICE int own_split() { return static_cast<int>(blockIdx.y); }

/// For the whole CTA. Returns whether `results` now has the sums over all of K.
template <class Accum, int Rows>
TW_DEVICE bool join_splits(const SplitK& split_k, int rows, Results<Accum, Rows>& results) {
  using Vector = std::conditional_t<std::is_integral_v<Accum>, uint4, float4>;  // int32 sums wrap.
  constexpr int kRowVectors = kTileColumns / 4;
  constexpr int kWarps = kThreads / 32;
  constexpr int kInFlight = 4;  // Rows, for each warp.
  static_assert(kRowVectors == 32 && SplitK::kMostSplits <= 32);

  const int others = split_k.splits - 1;
  const int first_other = static_cast<int>(blockIdx.x) * others;
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const auto own = [&](int row) -> Vector& {
    return reinterpret_cast<Vector*>(results.acc[row])[lane_index()];
  };
  const auto partial = [&](int split, int row) {
    return static_cast<Vector*>(split_k.partials) +
           ((((first_other + split) * Rows) + row) * kRowVectors) + lane_index();
  };
  const auto flag = [&](int split) {
    return Flag(split_k.flags[first_other + split], split_k.token);
  };

  if (own_split() < others) {
    __syncthreads();
    TW_NO_UNROLL for (int row = warp; row < rows; row += kWarps) {
      __stcg(partial(own_split(), row), own(row));
    }
    __syncthreads();
    if (threadIdx.x == 0) flag(own_split()).raise();
    return false;
  }

  if (warp == 0) {
    const Flag stored = flag(min(lane_index(), others - 1));
    stored.wait(/*pause_ns=*/20);
    if (lane_index() < others) stored.lower();
  }
  __syncthreads();
  TW_NO_UNROLL for (int first = warp; first < rows; first += kInFlight * kWarps) {
    const auto row_of = [&](int i) { return first + (i * kWarps); };
    Vector sums[kInFlight];
    TW_UNROLL for (int i = 0; i < kInFlight; ++i) sums[i] = own(row_of(i));
    _Pragma("unroll 4") for (int split = 0; split < others; ++split) {
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const Vector term = __ldcg(partial(split, min(row_of(i), rows - 1)));
        sums[i] = {sums[i].x + term.x, sums[i].y + term.y, sums[i].z + term.z, sums[i].w + term.w};
      }
    }
    TW_UNROLL for (int i = 0; i < kInFlight; ++i) own(row_of(i)) = sums[i];
  }
  return true;
}

}  // namespace tilewright::cuda::portable_gemm
