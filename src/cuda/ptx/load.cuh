// Loads from global memory in forms that the compiler would not choose.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

/// Loads 1, 2 or 4 bytes, or with 0 none, under predicates. The compiler would branch around them.
TW_DEVICE std::uint32_t load_or(const void* address, int bytes, std::uint32_t otherwise) {
  asm volatile(
      "{\n"
      ".reg .pred one, two, four;\n"
      "setp.eq.s32 one, %2, 1;\n"
      "setp.eq.s32 two, %2, 2;\n"
      "setp.eq.s32 four, %2, 4;\n"
      "@one ld.global.u8 %0, [%1];\n"
      "@two ld.global.u16 %0, [%1];\n"
      "@four ld.global.u32 %0, [%1];\n"
      "}"
      : "+r"(otherwise)
      : "l"(address), "r"(bytes));
  return otherwise;
}

}  // namespace tilewright::ptx
