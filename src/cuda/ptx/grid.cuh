// Dependent launch: a kernel may set itself up while its predecessor in the stream drains.
// Before sm_90 kernels never overlap, and both calls are empty.
#pragma once

#include "core/host_device.h"

namespace tilewright::ptx {

/// Returns when all earlier kernels in the stream have ended and their writes are visible.
TW_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Once every block has called this or ended, a successor that starts early may be scheduled.
TW_DEVICE void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A load under a predicate. The compiler would branch around it.
TW_DEVICE float load_or(const float* address, bool condition, float otherwise) {
  asm volatile(
      "{\n"
      ".reg .pred condition;\n"
      "setp.ne.b32 condition, %2, 0;\n"
      "@condition ld.global.f32 %0, [%1];\n"
      "}"
      : "+f"(otherwise)
      : "l"(address), "r"(static_cast<int>(condition)));
  return otherwise;
}

/// Into L2. It never faults.
TW_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace tilewright::ptx
