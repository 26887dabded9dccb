// The short kernels around a product run in chains, where a launch takes as long as the work. So
// each is scheduled while its predecessor still runs, and lets its successor do the same.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"

namespace tilewright::cuda {

/// A kernel that launch_with_pdl() starts must call this before it touches global memory.
TW_DEVICE void pdl_prologue() {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
}

template <class Params>
void launch_with_pdl(void (*kernel)(Params), LaunchShape shape, const Launch& launch,
                     const Params& params) {
  shape.pdl = true;
  launch_kernel(kernel, shape, launch, params);
}

inline LaunchShape grid_of(std::int64_t blocks, int threads) {
  return {.grid = dim3(static_cast<unsigned>(blocks)), .threads = threads};
}

}  // namespace tilewright::cuda
