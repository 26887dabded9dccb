// Describes a tensor to TMA.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace tilewright::cuda {

/// One of the outer dimensions of a tensor whose rows are contiguous.
struct TensorMapAxis {
  std::int64_t size = 1;
  std::int64_t stride = 0;  ///< In bytes.
  int box = 1;              ///< How much of the axis one copy moves.
};

/// Whether TMA takes this as an address's low bits or as a stride.
constexpr bool tma_accepts(std::int64_t bytes) {
  return bytes >= 0 && bytes % 16 == 0 && bytes < (std::int64_t{1} << 40);
}

/// The rows of a box. By default they are one panel of a SharedTile wide.
struct BoxRow {
  int bytes = 128;
  bool swizzled = true;  ///< Only rows of 32, 64 or 128 bytes can be.
};

/// A map of values of one, two or four bytes. The address must be mapped even if no box touches it:
/// TMA reads there in place of what is out of bounds. A miss in L2 fetches 128 or 256 bytes.
CUtensorMap make_tensor_map(std::uintptr_t address, int columns,
                            const std::array<TensorMapAxis, 4>& axes, int fetched_bytes = 128,
                            int element_bytes = 2, BoxRow row = {});

}  // namespace tilewright::cuda
