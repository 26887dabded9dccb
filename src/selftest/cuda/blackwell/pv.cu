// The self-test's Blackwell form: P V by tcgen05, from shared memory into tensor memory.
// Compiled, never run. docs/kernels/blackwell.md says what has been checked in its place.
#include <cstdint>
#include <cuda/ptx>

#include "selftest/cuda/blackwell/layout.h"
#include "selftest/cuda/boxes.cuh"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest {
namespace blackwell {

namespace isa = ::cuda::ptx;

template <int Dim>
struct Storage {
  PvLayout<Dim>::PTile p;
  PvLayout<Dim>::VTile v;
  ptx::Mbarrier full;
  std::uint64_t multiplied;  ///< An mbarrier, as cuda::ptx takes it.
  std::uint32_t allocation;
};

/// An ordinary barrier does not order tcgen05's work.
TW_DEVICE void sync_tensor_memory() {
  isa::tcgen05_fence_before_thread_sync();
  __syncthreads();
  isa::tcgen05_fence_after_thread_sync();
}

template <int Dim>
__global__ void __launch_bounds__(PvLayout<Dim>::kThreads)
    pv_kernel(const __grid_constant__ Operands operands) {
  using Layout = PvLayout<Dim>;
  constexpr std::uint32_t kColumns = Layout::kTensorColumns;
  auto& storage = shared_storage<Storage<Dim>>();
  const bool first_warp = threadIdx.x < 32;

  if (threadIdx.x == 0) isa::mbarrier_init(&storage.multiplied, 1);
  expect_tiles(storage.full, 2);
  if (first_warp) {  // A whole warp allocates, and the same one releases.
    isa::tcgen05_alloc(isa::cta_group_1, &storage.allocation, kColumns);
    isa::tcgen05_relinquish_alloc_permit(isa::cta_group_1);
  }
  sync_tensor_memory();
  const std::uint32_t base = storage.allocation;

  if (threadIdx.x == 0) {  // One thread issues an MMA for the whole CTA.
    load_tile(storage.p, operands.left_map, 0, storage.full);
    load_tile(storage.v, operands.right_map, 0, storage.full);
    storage.full.wait(0);
    isa::tcgen05_fence_after_thread_sync();
    const bool is_half = operands.dtype == DType::kFloat16;
    Layout::for_each_mma(storage.p.address(), storage.v.address(), base, is_half, [](Mma mma) {
      isa::tcgen05_mma(isa::kind_f16, isa::cta_group_1, mma.result, mma.left, mma.right,
                       mma.instruction, mma.add);
    });
    isa::tcgen05_commit(isa::cta_group_1, &storage.multiplied);
  }
  __syncwarp();
  while (!isa::mbarrier_try_wait_parity(&storage.multiplied, 0)) {
  }
  __syncwarp();
  isa::tcgen05_fence_after_thread_sync();

  Layout::for_each_read(static_cast<int>(threadIdx.x), base, [&](std::uint32_t from, int to) {
    std::uint32_t words[Layout::kReadColumns]{};
    isa::tcgen05_ld_32x32b(words, from);
    isa::tcgen05_wait_ld();
    TW_UNROLL for (int i = 0; i < Layout::kReadColumns; ++i) {
      operands.result[to + i] = __uint_as_float(words[i]);
    }
  });

  sync_tensor_memory();
  if (first_warp) isa::tcgen05_dealloc(isa::cta_group_1, base, kColumns);
}

template <int Dim>
Kernel pv() {
  return {.function = pv_kernel<Dim>,
          .threads = PvLayout<Dim>::kThreads,
          .shared_bytes = sizeof(Storage<Dim>),
          .left_box_rows = kRows,
          .right_box_rows = kKeys};
}

}  // namespace blackwell

Kernel blackwell_pv(DType /*dtype*/, int dim) {
  if (dim == 64) return blackwell::pv<64>();
  if (dim == 128) return blackwell::pv<128>();
  if (dim == 256) return blackwell::pv<256>();
  if (dim == 512) return blackwell::pv<512>();
  return {};
}

}  // namespace tilewright::cuda::selftest
