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

/// The same, for scattered data: a miss in L2 does not fetch the rest of the cache line.
template <int Bytes>
TW_DEVICE void copy_sector_async(std::uint32_t to, const void* from, bool exists) {
  const int bytes = exists ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(Bytes)
                 : "memory");
  }
}

/// `Count` copies of 16 bytes at constant steps, of which the first `existing` have a source. They
/// share their address registers, which a copy holds on to for many cycles.
template <int Count, int ToStep, int FromStep, int Index = 0>
TW_DEVICE void copy_async_strided(std::uint32_t to, const void* from, int existing) {
  asm volatile(
      "{ .reg .pred absent; setp.le.s32 absent, %2, %3;"
      "  cp.async.cg.shared.global.L2::128B [%0 + %4], [%1 + %5], 16, absent; }"
      :
      : "r"(to), "l"(from), "r"(existing), "n"(Index), "n"(Index * ToStep), "n"(Index * FromStep)
      : "memory");
  if constexpr (Index + 1 < Count) {
    copy_async_strided<Count, ToStep, FromStep, Index + 1>(to, from, existing);
  }
}

/// Makes a group, which may be empty, of the copies that this thread has started since the last.
TW_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns when all but this thread's latest `Pending` groups have landed.
template <int Pending>
TW_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Returns when this thread's copies have landed. Other threads see them after a barrier.
TW_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tilewright::ptx
