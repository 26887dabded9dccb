// What the stages of the self-test's Blackwell form have in common. A CTA has four warps, and so a
// lane of tensor memory for each row. Verified, never run: see docs/kernels/blackwell.md.
#pragma once

#include "cuda/tile/tensor_memory.cuh"
#include "selftest/cuda/boxes.cuh"
#include "selftest/cuda/fragments.cuh"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest::blackwell {

static_assert(kRows == tcgen05::kLanes);

/// A stage's barriers and tensor memory. It lives in shared memory, and all threads call it.
struct Bench {
  ptx::Mbarrier loaded, multiplied;
  tcgen05::Allocation<tcgen05::kColumns> allocation;

  /// `loaded` then takes one arrival for each tile.
  TW_DEVICE tcgen05::Address open(int tiles) {
    if (threadIdx.x == 0) {
      loaded.init(tiles);
      multiplied.init(1);
      ptx::fence_mbarrier_init();
    }
    if (warp_index() == 0) allocation.acquire();
    tcgen05::sync_cta();
    return allocation.first();
  }

  /// Runs the n-th GEMM to its end, once the tiles are loaded and tensor memory is free for it.
  template <int K, class Gemm>
  TW_DEVICE void multiply(const Gemm& gemm, int n) {
    __syncwarp();
    tcgen05::sync_cta();
    if (threadIdx.x == 0) {
      tcgen05::wait(loaded, 0);
      tcgen05::multiply<K>(gemm);
      tcgen05::commit(multiplied);
    }
    tcgen05::wait(multiplied, n % 2);
  }

  TW_DEVICE void close() const {
    tcgen05::sync_cta();
    if (warp_index() == 0) allocation.release();
  }
};

/// Copies all rows of some columns from tensor memory to a row-major matrix.
TW_DEVICE void copy_out(tcgen05::Address from, int columns, float* to, int stride) {
  constexpr int kAtOnce = 64;
  TW_NO_UNROLL for (int column = 0; column < columns; column += kAtOnce) {
    TW_UNROLL for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
      const int row = tcgen05::fragment_lane(fragment);
      Accumulator<kAtOnce> values;
      tcgen05::load(values, from.at(row, column));
      store(values, to + (row * stride) + column, stride);
    }
  }
}

}  // namespace tilewright::cuda::selftest::blackwell
