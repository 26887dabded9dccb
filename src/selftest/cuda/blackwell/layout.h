// Where the operands and the result of a Blackwell P V lie, as tcgen05 is told it. The kernel takes
// every descriptor and address from here, so that a model on the host can check them.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/tile/shared_tile.cuh"
#include "selftest/shapes.h"

namespace tilewright::cuda::selftest::blackwell {

/// Tensor memory has 128 lanes of 512 fp32 columns. Row i of the result is in lane i.
TW_HOST_DEVICE constexpr std::uint32_t tensor_address(std::uint32_t base, int lane, int column) {
  return base + (static_cast<std::uint32_t>(lane) << 16) + static_cast<std::uint32_t>(column);
}

/// wgmma's descriptor serves, with the constant that tcgen05 wants in bits 46 to 48.
TW_HOST_DEVICE constexpr std::uint64_t shared_descriptor(Descriptor tile, int bytes) {
  return tile.at(bytes) | (std::uint64_t{1} << 46);
}

/// "Instruction descriptor" in the PTX manual, for a dense GEMM whose right operand is
/// row-major.
TW_HOST_DEVICE constexpr std::uint32_t instruction_descriptor(bool is_half, int rows, int columns) {
  constexpr std::uint32_t kFloat32Result = 1U << 4;
  constexpr std::uint32_t kBFloat16Operands = (1U << 7) | (1U << 10);
  constexpr std::uint32_t kTransposedRight = 1U << 16;
  return kFloat32Result | (is_half ? 0 : kBFloat16Operands) | kTransposedRight |
         static_cast<std::uint32_t>(columns >> 3 << 17) |
         static_cast<std::uint32_t>(rows >> 4 << 24);
}

/// The operands of one tcgen05.mma.
struct Mma {
  std::uint32_t result;
  std::uint64_t left, right;
  std::uint32_t instruction;
  bool add;
};

template <int Dim>
struct PvLayout {
  using PTile = SharedTile<stages::kRows, stages::kKeys>;
  using VTile = SharedTile<stages::kKeys, Dim>;

  static constexpr int kThreads = stages::kRows;  ///< A warp reaches only its own 32 lanes.
  static constexpr int kTensorColumns = Dim;
  static constexpr int kMmaColumns = min(Dim, 256);
  static constexpr int kReadColumns = 32;

  /// Calls issue(Mma) for each instruction, given the tiles' addresses and the allocation's.
  template <class Issue>
  static TW_HOST_DEVICE void for_each_mma(std::uint32_t p, std::uint32_t v, std::uint32_t base,
                                          bool is_half, Issue issue) {
    const Descriptor left(p, PTile::kPanelBytes);
    const Descriptor right(v, VTile::kPanelBytes);
    TW_UNROLL for (int column = 0; column < Dim; column += kMmaColumns) {
      TW_UNROLL for (int key = 0; key < stages::kKeys; key += 16) {
        issue(Mma{.result = tensor_address(base, 0, column),
                  .left = shared_descriptor(left, PTile::offset(0, key)),
                  .right = shared_descriptor(right, VTile::offset(key, column)),
                  .instruction = instruction_descriptor(is_half, stages::kRows, kMmaColumns),
                  .add = key > 0});
      }
    }
  }

  /// Calls read(address, offset) for each tcgen05.ld of a thread. It yields kReadColumns values,
  /// which belong at that offset in the result.
  template <class Read>
  static TW_HOST_DEVICE void for_each_read(int thread, std::uint32_t base, Read read) {
    TW_NO_UNROLL for (int column = 0; column < Dim; column += kReadColumns) {
      read(tensor_address(base, thread / 32 * 32, column), (thread * Dim) + column);
    }
  }
};

}  // namespace tilewright::cuda::selftest::blackwell
