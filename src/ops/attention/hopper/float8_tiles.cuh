// Tiles of fp8 values in shared memory, and how they are widened to fp16, which is exact. Such a
// tile counts its columns in pairs of values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tile/float8.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda::hopper {

/// A KV block of 64 fp8 dims, under the swizzle of 64-byte rows. TMA is slow to fill the other half
/// of a SharedTile's rows with zeros.
template <int Keys>
struct alignas(1024) HalfPanel {
  static constexpr int kRowBytes = kPanelRowBytes / 2, kColumns = kPanelColumns / 2;
  static constexpr int kPanels = 1, kPanelBytes = Keys * kRowBytes, kBytes = kPanelBytes;

  std::byte bytes[kBytes];

  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return ptx::shared_address(bytes); }
  static TW_DEVICE int offset(int row, int column) {
    return (row * kRowBytes) + ((2 * column) ^ ((row & 6) * 8));
  }
};

/// fp8 values in the last panels of the SharedTile<Rows, Dim> in which they will be widened.
template <int Rows, int Dim>
struct Float8Tail {
  using Block = SharedTile<Rows, Dim / 2>;
  static constexpr int kColumns = Block::kColumns, kRowBytes = Block::kRowBytes;
  static constexpr int kPanels = Block::kPanels, kPanelBytes = Block::kPanelBytes;
  static constexpr int kBytes = Block::kBytes;

  SharedTile<Rows, Dim> wide;

  [[nodiscard]] TW_DEVICE const Block& block() const {
    return reinterpret_cast<const Block&>(wide.bytes[sizeof(wide) - kBytes]);
  }
  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return block().address(); }
  static TW_DEVICE int offset(int row, int column) { return Block::offset(row, column); }
};

/// One 16-byte chunk of `Count` rows that lie `Step` apart. With steps of eight the swizzle is the
/// same for all, so their addresses differ by constants. Eight lanes take the same chunk of
/// neighbouring rows, which avoids bank conflicts.
template <int Count, int Step>
struct Float8Chunks {
  static_assert(Step % 8 == 0);

  uint4 stored[Count];

  template <class Narrow>
  TW_DEVICE Float8Chunks(const Narrow& from, int row, int column) {
    const std::byte* first = from.bytes + from.offset(row, column);
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      stored[i] = *reinterpret_cast<const uint4*>(first + (i * Step * from.kRowBytes));
    }
  }

  template <bool IsE4M3, class Wide>
  TW_DEVICE void widen_into(Wide& to, int row, int column) const {
    const int offset = to.offset(row, 2 * column);
    std::byte* const halves[2] = {to.bytes + offset, to.bytes + (offset ^ 16)};
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      const auto [x, y, z, w] = stored[i];
      *reinterpret_cast<uint4*>(halves[0] + (i * Step * to.kRowBytes)) = widen<Half, IsE4M3>(x, y);
      *reinterpret_cast<uint4*>(halves[1] + (i * Step * to.kRowBytes)) = widen<Half, IsE4M3>(z, w);
    }
  }
};

/// For a warpgroup, which takes 32 rows of half a panel at a time.
template <bool IsE4M3, class Narrow, int Rows, int Dim>
TW_DEVICE void widen_tile(const Narrow& from, SharedTile<Rows, Dim>& to) {
  constexpr int kHalfPanel = kPanelColumns / 2;
  const int lane = ptx::fresh_lane_index();
  const int row = static_cast<int>(threadIdx.x / 32 % 4 * 8) + (lane & 7);
  TW_UNROLL for (int first = 0; first < Dim / 2; first += kHalfPanel) {
    const int column = first + (lane & 24);
    Float8Chunks<Rows / 32, 32>(from, row, column).template widen_into<IsE4M3>(to, row, column);
  }
}

/// For a warp, which takes its 16 rows. A panel of fp8 becomes two, which overwrite no later one.
template <bool IsE4M3, int Dim>
TW_DEVICE void widen_own_rows(Float8Tail<kWarpgroupRows, Dim>& tail) {
  static_assert(Dim % kPanelColumns == 0);
  constexpr int kHalfPanel = kPanelColumns / 2;
  const int lane = ptx::fresh_lane_index();
  const int row = static_cast<int>(threadIdx.x / 32 % 4 * 16) + (lane & 7);
  TW_NO_UNROLL for (int first = 0; first < Dim / 2; first += kPanelColumns) {
    const int column = first + (lane & 24);
    const Float8Chunks<2, 8> left(tail.block(), row, column);
    const Float8Chunks<2, 8> right(tail.block(), row, column + kHalfPanel);
    __syncwarp();
    left.widen_into<IsE4M3>(tail.wide, row, column);
    if (first + kHalfPanel < Dim / 2) right.widen_into<IsE4M3>(tail.wide, row, column + kHalfPanel);
  }
}

}  // namespace tilewright::cuda::hopper
