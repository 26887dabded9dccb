// Programmatic dependent launch (PDL): a kernel sets itself up while the one before it drains.
// Before sm_90 kernels never overlap, and only prefetch() does anything.
#pragma once

#include "core/host_device.h"

namespace tilewright::ptx {

/// Returns when all earlier kernels in the stream have ended and their writes are visible.
TW_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Empties L1, where a read before pdl_wait() may have left values that are now stale.
TW_DEVICE void invalidate_l1() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

/// Once every CTA has called this or ended, the next kernel may start, if it is launched with PDL.
TW_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Into L2. It never faults.
TW_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace tilewright::ptx
