// Counts bits, on the host and in kernels. nvcc accepts std::popcount and its kin in a kernel, and
// then silently drops the code that leads to some of them.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace tilewright {

TW_HOST_DEVICE int count_ones(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return std::popcount(bits);
#endif
}

TW_HOST_DEVICE int leading_zeros(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __clzll(static_cast<long long>(bits));
#else
  return std::countl_zero(bits);
#endif
}

}  // namespace tilewright
