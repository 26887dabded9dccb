// Programmatic dependent launch (PDL) for short kernels, whose launch takes as long as their work.
// Each is scheduled while the kernel before it still runs, and lets the next one do the same.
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

inline LaunchShape grid_of(std::int64_t ctas, int threads) {
  return {.grid = dim3(static_cast<unsigned>(ctas)), .threads = threads};
}

}  // namespace tilewright::cuda
