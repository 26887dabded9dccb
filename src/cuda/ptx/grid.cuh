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

/// Reads each line of a kernel's parameters, so that the misses in the constant cache come during
/// the wait for the predecessor, and not one by one after it.
template <class Params>
TW_DEVICE void warm_parameters(const Params& params) {
  constexpr unsigned kLineWords = 16;
  unsigned all = 0;
  TW_UNROLL for (unsigned i = 0; i < sizeof(Params) / 4; i += kLineWords) {
    all |= reinterpret_cast<const unsigned*>(&params)[i];
  }
  if (all == 0) __nanosleep(0);  // A use that ptxas cannot remove.
}

TW_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace tilewright::ptx
