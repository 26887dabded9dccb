// Gives up data in global memory that nothing will read again (sm_80 and later).
#pragma once

#include "core/host_device.h"

namespace tilewright::ptx {

inline constexpr int kLineBytes = 128;

/// Drops an aligned cache line from L2, unwritten. What it then holds is undefined.
TW_DEVICE void discard_line(void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

}  // namespace tilewright::ptx
