// Loads from global memory in forms that the compiler would not choose.
#pragma once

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

}  // namespace tilewright::ptx
