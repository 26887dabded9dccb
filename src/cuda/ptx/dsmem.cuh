// Distributed shared memory (DSMEM): stores into another CTA of the cluster. Each store counts its
// bytes on an mbarrier there, so the receiver needs no fence and the sender need not stay alive.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace tilewright::ptx {

/// A buffer and its barrier in one CTA of the cluster, named by their twins in this one.
class RemoteBuffer {
 public:
  TW_DEVICE RemoteBuffer(const float* buffer, const Mbarrier& barrier, int rank)
      : buffer_(address_in_cta(buffer, rank)), barrier_(address_in_cta(&barrier, rank)) {}

  TW_DEVICE void store(int index, float value) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                 :
                 : "r"(buffer_ + (4 * index)), "f"(value), "r"(barrier_)
                 : "memory");
  }

  TW_DEVICE void store(int index, float4 values) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];"
        :
        : "r"(buffer_ + (4 * index)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
          "r"(barrier_)
        : "memory");
  }

 private:
  std::uint32_t buffer_, barrier_;
};

/// Copies a run of shared memory to the same place in another CTA, by TMA. The bytes count on that
/// CTA's twin of `full`.
TW_DEVICE void copy_to_cta(int rank, const void* start, int bytes, const Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(address_in_cta(start, rank)), "r"(shared_address(start)), "r"(bytes),
        "r"(address_in_cta(&full, rank))
      : "memory");
}

}  // namespace tilewright::ptx
