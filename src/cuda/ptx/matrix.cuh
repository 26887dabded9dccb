// Moves four 8x8 matrices of 16-bit values between shared memory and MMA fragments.
// Lane i supplies the address of row i % 8 of matrix i / 8.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

/// Shared memory is addressed by 32-bit offsets, which cost half the registers of a pointer.
TW_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Read anew each time. The compiler would otherwise compute every address that depends on the
/// lane once, and keep them all in registers throughout the main loop.
TW_DEVICE int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

TW_DEVICE void load_matrices(std::uint32_t* to, std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

TW_DEVICE void load_matrices_transposed(std::uint32_t* to, std::uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

/// sm_90 and later.
TW_DEVICE void store_matrices(std::uint32_t row_address, const std::uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

TW_DEVICE void store_matrices_transposed(std::uint32_t row_address, const std::uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace tilewright::ptx
