// How Blackwell's tensor cores are told where operands and results lie. Every kernel takes its
// descriptors from here. It is plain arithmetic, which the tests run against a model on the host.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/tile/shared_tile.cuh"

namespace tilewright::cuda::tcgen05 {

/// Tensor memory has 128 lanes of 512 words. Our MMAs have M = 128, so row i lies in lane i.
inline constexpr int kLanes = 128;
inline constexpr int kColumns = 512;
inline constexpr int kMmaDepth = 16;  ///< The K of one instruction.
inline constexpr int kMaxDepth = 1024;

/// A place in tensor memory.
struct Address {
  std::uint32_t bits;

  [[nodiscard]] TW_HOST_DEVICE constexpr Address at(int lane, int column) const {
    return {bits + static_cast<std::uint32_t>((lane << 16) + column)};
  }
};

/// A warp reaches only its own quarter of the lanes: warp w has those from 32 x (w % 4). They make
/// two fragments of 16 rows.
inline constexpr int kFragments = 2;

/// The first lane of one of a thread's fragments.
TW_HOST_DEVICE constexpr int fragment_lane(int thread, int fragment) {
  return (thread & 96) + (16 * fragment);
}

/// Either operand, in the layout of a SharedTile.
struct SharedOperand {
  std::uint32_t address;
  int panel_bytes;
  bool mn_major;  ///< The tile's rows run along M or N, and not along K.

  /// wgmma's descriptor serves, with the constant that tcgen05 wants in bits 46 to 48.
  [[nodiscard]] TW_HOST_DEVICE constexpr std::uint64_t from(int k) const {
    const int bytes =
        mn_major ? k * kPanelRowBytes : (k / kPanelColumns * panel_bytes) + (k % kPanelColumns * 2);
    return Descriptor(address, panel_bytes).at(bytes) | (std::uint64_t{1} << 46);
  }
};

/// The A operand in tensor memory, with two values of K in each column.
struct TensorOperand {
  static constexpr bool mn_major = false;  // NOLINT(readability-identifier-naming): as above.

  Address first;

  [[nodiscard]] TW_HOST_DEVICE constexpr Address from(int k) const { return first.at(0, k / 2); }
};

/// result = a x b, or result += a x b, in fp32.
template <class A>
struct Gemm {
  Address result;
  A a;
  SharedOperand b;
  int columns;   ///< N: a multiple of 16, up to 256.
  bool is_half;  ///< The operands are fp16, or else bf16.
  bool add = false;
  int depth = kMaxDepth;  ///< From this K on, an operand is all zeros, and needs no MMA.

  /// "Instruction descriptor" in the PTX manual. On Hopper, all of this is part of the opcode.
  [[nodiscard]] TW_HOST_DEVICE constexpr std::uint32_t instruction() const {
    constexpr int kFloat32Result = 1 << 4;
    constexpr int kBFloat16Operands = (1 << 7) | (1 << 10);
    return static_cast<std::uint32_t>(kFloat32Result | (is_half ? 0 : kBFloat16Operands) |
                                      (int{a.mn_major} << 15) | (int{b.mn_major} << 16) |
                                      (columns >> 3 << 17) | (kLanes >> 4 << 24));
  }

  /// Calls issue(result, a, b, instruction, add) for each tcgen05.mma over tiles K deep.
  template <int K, class Issue>
  TW_HOST_DEVICE void for_each_mma(Issue issue) const {
    TW_UNROLL for (int k = 0; k < K; k += kMmaDepth) {
      if (k == 0 || k < depth) issue(result, a.from(k), b.from(k), instruction(), add || k > 0);
    }
  }
};

using SharedGemm = Gemm<SharedOperand>;
using TensorGemm = Gemm<TensorOperand>;

}  // namespace tilewright::cuda::tcgen05
