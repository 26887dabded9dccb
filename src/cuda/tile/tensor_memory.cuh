// Blackwell's MMAs, and the tensor memory that takes their results. One thread issues an MMA for
// the whole CTA, and warps then move 16 rows at a time between tensor memory and their registers,
// in the layout of fragment.cuh. So what follows an MMA on Hopper can follow one here.
//
// tcgen05 needs fences and waits that our verifier does not check. They are all in this file, and
// no kernel uses its instructions in any other way:
//
//     MMA to warps     multiply(), commit()     then   wait(), load()
//     warps to MMA     load() or store(), hand_over()   then   wait(), multiply()
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/tcgen05.h"

namespace tilewright::cuda::tcgen05 {

namespace isa = ::cuda::ptx;

/// A CTA's columns of tensor memory: a power of two, from 32. It lives in shared memory.
template <std::uint32_t Columns>
class Allocation {
 public:
  /// For one whole warp, before sync().
  TW_DEVICE void acquire() {
    __syncwarp();
    isa::tcgen05_alloc(isa::cta_group_1, &first_.bits, Columns);
    isa::tcgen05_relinquish_alloc_permit(isa::cta_group_1);
  }

  /// For the same warp, after a sync() or a wait() that follows every use.
  TW_DEVICE void release() const {
    __syncwarp();
    isa::tcgen05_dealloc(isa::cta_group_1, first_.bits, Columns);
  }

  [[nodiscard]] TW_DEVICE Address first() const { return first_; }

 private:
  Address first_;
};

/// Makes an ordinary barrier, which `meet` calls, order tcgen05's work too.
template <class Meet>
TW_DEVICE void sync(Meet meet) {
  isa::tcgen05_fence_before_thread_sync();
  meet();
  isa::tcgen05_fence_after_thread_sync();
}

TW_DEVICE void sync_cta() { sync(ptx::cta_sync); }

TW_DEVICE void wait(ptx::Mbarrier& barrier, std::uint32_t parity) {
  barrier.wait(parity);
  isa::tcgen05_fence_after_thread_sync();
}

/// One arrival for a whole warp, which has done with its loads and stores.
TW_DEVICE void hand_over(ptx::Mbarrier& barrier) {
  isa::tcgen05_fence_before_thread_sync();
  __syncwarp();
  barrier.arrive(lane_index() == 0);
}

// For the one thread that issues MMAs.

template <int Rows, int Columns>
TW_DEVICE SharedOperand k_major(const SharedTile<Rows, Columns>& tile) {
  return {.address = tile.address(), .panel_bytes = tile.kPanelBytes, .mn_major = false};
}

template <int Rows, int Columns>
TW_DEVICE SharedOperand mn_major(const SharedTile<Rows, Columns>& tile) {
  return {.address = tile.address(), .panel_bytes = tile.kPanelBytes, .mn_major = true};
}

template <int K>
TW_DEVICE void multiply(const SharedGemm& gemm) {
  gemm.for_each_mma<K>([](Address d, std::uint64_t a, std::uint64_t b, auto instruction, bool add) {
    isa::tcgen05_mma(isa::kind_f16, isa::cta_group_1, d.bits, a, b, instruction, add);
  });
}

template <int K>
TW_DEVICE void multiply(const TensorGemm& gemm) {
  gemm.for_each_mma<K>([](Address d, Address a, std::uint64_t b, auto instruction, bool add) {
    isa::tcgen05_mma_tmem_a(isa::kind_f16, isa::cta_group_1, d.bits, a.bits, b, instruction, add);
  });
}

/// Arrives once all of this thread's MMAs so far have ended, in each CTA of a cluster of that size.
TW_DEVICE void commit(ptx::Mbarrier& barrier, int cluster = 1) {
  auto* state = reinterpret_cast<std::uint64_t*>(&barrier);
  cluster == 1 ? isa::tcgen05_commit(isa::cta_group_1, state)
               : isa::tcgen05_commit_multicast(isa::cta_group_1, state,
                                               static_cast<std::uint16_t>((1 << cluster) - 1));
}

// For whole warps. The lane of an address must come from here.

TW_DEVICE int fragment_lane(int fragment) {
  return fragment_lane(static_cast<int>(threadIdx.x), fragment);
}

template <int Columns>
TW_DEVICE void load(Accumulator<Columns>& to, Address from) {
  std::uint32_t words[Columns / 2];
  __syncwarp();
  isa::tcgen05_ld_16x256b(words, from.bits);
  isa::tcgen05_wait_ld();
  TW_UNROLL for (int i = 0; i < Columns / 2; ++i) to.values[i] = __uint_as_float(words[i]);
}

template <int Columns>
TW_DEVICE void store(const Accumulator<Columns>& from, Address to) {
  std::uint32_t words[Columns / 2];
  TW_UNROLL for (int i = 0; i < Columns / 2; ++i) words[i] = __float_as_uint(from.values[i]);
  __syncwarp();
  isa::tcgen05_st_16x256b(to.bits, words);
  isa::tcgen05_wait_st();
}

/// As a TensorOperand.
template <int Columns>
TW_DEVICE void store(const FragmentA<Columns>& from, Address to) {
  __syncwarp();
  isa::tcgen05_st_16x128b(to.bits, from.pairs);
  isa::tcgen05_wait_st();
}

/// A fragment that stays in tensor memory, and can be changed there as an Accumulator is.
template <int Columns>
struct ResidentAccumulator {
  Address first;

  template <class Visit>
  TW_DEVICE void for_each(Visit visit) const {
    constexpr int kAtOnce = 32;
    TW_NO_UNROLL for (int column = 0; column < Columns; column += kAtOnce) {
      Accumulator<kAtOnce> part;
      load(part, first.at(0, column));
      part.for_each([&](float& value, int half, int i) { visit(value, half, (column / 4) + i); });
      store(part, first.at(0, column));
    }
  }
};

}  // namespace tilewright::cuda::tcgen05
