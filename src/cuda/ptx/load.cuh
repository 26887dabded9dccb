// Loads from global memory in forms that the compiler would not choose.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

/// A load under a predicate. The compiler would branch around it.
TW_DEVICE float load_or(const float* address, bool condition, float otherwise) {
  asm volatile(
      "{\n"
      ".reg .pred condition;\n"
      "setp.ne.b32 condition, %2, 0;\n"
      "@condition ld.global.f32 %0, [%1];\n"
      "}"
      : "+f"(otherwise)
      : "l"(address), "r"(static_cast<int>(condition)));
  return otherwise;
}

/// The same for a pair.
TW_DEVICE float2 load_or(const float2* address, bool condition, float2 otherwise) {
  asm volatile(
      "{\n"
      ".reg .pred condition;\n"
      "setp.ne.b32 condition, %3, 0;\n"
      "@condition ld.global.v2.f32 {%0, %1}, [%2];\n"
      "}"
      : "+f"(otherwise.x), "+f"(otherwise.y)
      : "l"(address), "r"(static_cast<int>(condition)));
  return otherwise;
}

/// The same for 1, 2 or 4 bytes, which become the low bits of the result. With 0 it loads nothing.
TW_DEVICE float load_bits_or(const void* address, int bytes, float otherwise) {
  std::uint32_t bits = __float_as_uint(otherwise);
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
      : "+r"(bits)
      : "l"(address), "r"(bytes));
  return __uint_as_float(bits);
}

}  // namespace tilewright::ptx
