// Copies from global to shared memory that pass through no register (sm_80 and later).
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

/// Starts a copy between addresses aligned to its size. If the source does not exist, zeros are
/// written and `from` may be any address.
template <int Bytes>
TW_DEVICE void copy_async(std::uint32_t to, const void* from, bool exists) {
  if constexpr (Bytes == 16) {  // The only size that may bypass L1.
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
        :
        : "r"(to), "l"(from), "r"(static_cast<std::uint32_t>(exists))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "  cp.async.ca.shared.global.L2::128B [%0], [%1], %3, absent; }"
        :
        : "r"(to), "l"(from), "r"(static_cast<std::uint32_t>(exists)), "n"(Bytes)
        : "memory");
  }
}

/// Returns when this thread's copies have landed. Other threads see them after a barrier.
TW_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tilewright::ptx
