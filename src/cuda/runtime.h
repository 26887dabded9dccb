// Host-side helpers that every CUDA launcher shares.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include <cstdint>

#include "core/operator.h"

namespace tilewright::cuda {

/// Throws DeviceError, naming the action, unless the status is success.
void check(cudaError_t status, const char* action);

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  /// Deals CTAs to the GPCs in turn, as happens to clusters (sm_90 and later). Otherwise they
  /// fill one GPC after another.
  bool spreads = false;
  /// PDL: the kernel may start while the one before it drains (sm_90 and later). It must
  /// then write no global memory before ptx::pdl_wait(), and trust none that it read.
  bool pdl = false;
};

/// Launches a kernel that takes one struct by value, under a DeviceGuard. It goes straight to the
/// driver, which spares the runtime's look-ups. The first launch on a device raises the kernel's
/// shared-memory limit.
void launch_kernel(const void* kernel, const LaunchShape& shape, const Launch& launch,
                   const void* params);

template <class Params>
void launch_kernel(void (*kernel)(Params), const LaunchShape& shape, const Launch& launch,
                   const Params& params) {
  launch_kernel(reinterpret_cast<const void*>(kernel), shape, launch, &params);
}

/// What the raised flags of one launch hold: see tile/flag.cuh. It first clears those flags if
/// TILEWRIGHT_CLEAR_FLAGS is set, so that a checker of unwritten memory can attend to the rest.
std::uint64_t fresh_token(std::uint64_t* flags, int count, const Launch& launch);

}  // namespace tilewright::cuda
