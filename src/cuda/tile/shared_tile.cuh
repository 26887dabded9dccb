// A tile of 16-bit values in shared memory, in the one layout that TMA, wgmma and ldmatrix share.
//
// The columns are cut into panels of 64, so that a panel's row is 128 bytes. Within a row, the
// 16-byte chunk c is stored at c ^ (row % 8): eight rows of one chunk then cover all the banks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"

#ifdef __CUDACC__
#include "cuda/ptx/matrix.cuh"
#endif

namespace tilewright::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

/// Tells wgmma where an operand lies ("Matrix Descriptor Format" in the PTX manual).
class Descriptor {
 public:
  TW_HOST_DEVICE constexpr Descriptor(std::uint32_t address, int panel_bytes)
      : low_(((address & 0x3FFFF) >> 4) | (static_cast<std::uint32_t>(panel_bytes >> 4) << 16)) {}

  /// The operand that starts some bytes further on. Only the low word varies, so this is one add.
  [[nodiscard]] TW_HOST_DEVICE constexpr std::uint64_t at(int bytes) const {
    constexpr std::uint64_t kEightRowsApart = std::uint64_t{8 * kPanelRowBytes >> 4} << 32;
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    return kSwizzle128 | kEightRowsApart | (low_ + static_cast<std::uint32_t>(bytes >> 4));
  }

  /// The index-th of like operands that lie so many bytes apart.
  [[nodiscard]] TW_HOST_DEVICE constexpr Descriptor nth(int index, int bytes) const {
    Descriptor moved = *this;
    moved.low_ += static_cast<std::uint32_t>(index * (bytes >> 4));
    return moved;
  }

 private:
  std::uint32_t low_;
};

template <int Rows, int Columns>
struct alignas(8 * kPanelRowBytes) SharedTile {
  static_assert(Rows % 8 == 0, "the swizzle repeats every eight rows");

  static constexpr int kColumns = Columns;
  static constexpr int kRowBytes = kPanelRowBytes;
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kPanelBytes = Rows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  /// Of a value, from the tile's start.
  static TW_HOST_DEVICE constexpr int offset(int row, int column) {
    const int in_row = ((column & 63) * 2) ^ ((row & 7) * 16);
    return ((column >> 6) * kPanelBytes) + (row * kPanelRowBytes) + in_row;
  }

  /// Given the address of a chunk in a row's first 16 columns, that of the chunk `columns` further
  /// on, a multiple of 16. One register and a constant then serve a whole row of fragments.
  static TW_HOST_DEVICE constexpr std::uint32_t shifted(std::uint32_t address, int columns) {
    return (address ^ (columns % kPanelColumns * 2)) + (columns / kPanelColumns * kPanelBytes);
  }

#ifdef __CUDACC__
  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return ptx::shared_address(bytes); }
  [[nodiscard]] TW_DEVICE Descriptor descriptor() const { return {address(), kPanelBytes}; }

  /// What this lane names when ldmatrix or stmatrix moves the first 16 columns of 16 rows.
  [[nodiscard]] TW_DEVICE std::uint32_t fragment_address(int first_row) const {
    const int lane = ptx::fresh_lane_index();
    return address() + (first_row * kPanelRowBytes) + offset(lane & 15, (lane >> 4) * 8);
  }

  /// The eight values from a column that is a multiple of eight.
  TW_DEVICE uint4& chunk(int row, int column) {
    return *reinterpret_cast<uint4*>(bytes + offset(row, column));
  }
  [[nodiscard]] TW_DEVICE uint4 chunk(int row, int column) const {
    return *reinterpret_cast<const uint4*>(bytes + offset(row, column));
  }

  /// The index-th run of `Width` columns, which is whole panels.
  template <int Width>
  [[nodiscard]] TW_DEVICE const SharedTile<Rows, Width>& columns(int index) const {
    static_assert(Width % kPanelColumns == 0);
    return reinterpret_cast<const SharedTile<Rows, Width>*>(this)[index];
  }
#endif

  std::byte bytes[kBytes];
};

}  // namespace tilewright::cuda
