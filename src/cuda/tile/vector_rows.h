// Tells the host when a kernel may move whole chunks (chunk.cuh) with no test of its own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

namespace tilewright::cuda {

/// The tensor's rows are contiguous, and each starts at a multiple of eight values and of 16 bytes.
inline bool has_vector_rows(const void* data, std::int64_t column,
                            std::initializer_list<std::int64_t> strides) {
  return column == 1 && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(strides, [](std::int64_t n) { return n >= 0 && n % 8 == 0; });
}

}  // namespace tilewright::cuda
