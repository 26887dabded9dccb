// 4-bit weights, laid out for the kernels. docs/weights.md describes the formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// What a weight's true value is. G weights along K share a scale, and a zero.
enum class WeightFormat : std::uint8_t {
  kInt4,   ///< (code - zero) * scale. G is 32, 64, 128 or K, and scales have any float type.
  kMxfp4,  ///< e2m1(code) * scale. G is 32, and scales are e8m0, or uint8 with those bits.
  kNvfp4,  ///< e2m1(code) * scale * global_scale. G is 16, and scales are e4m3.
};

/// Weights [N,K] or [E,N,K] as a checkpoint holds them, in host memory.
struct PackArguments {
  WeightFormat format = WeightFormat::kInt4;
  TensorView codes;                 ///< uint8 [N,K/2] or [E,N,K/2], even k in the low nibble.
  TensorView scales;                ///< [N,K/G] or [E,N,K/G]
  std::optional<TensorView> zeros;  ///< For int4: uint8, in the scales' shape. 8 without it.
  Scale global_scale = 1.0F;        ///< For nvfp4. A tensor broadcasts to [N] or [E,N].
  /// [K] or [E,K]: the group of each k, where that is not k / G. Every group has G members.
  std::optional<TensorView> g_idx;
};

/// What `pack_weights` makes. The tensors' layout may change between releases, so do not store
/// them. They may be copied, byte for byte, to any memory or device.
struct PackedWeights {
  WeightFormat format = WeightFormat::kInt4;
  std::int64_t k = 0;
  TensorView codes, scales;
  std::optional<TensorView> zeros, global_scale, order;
};

/// The bytes that `pack_weights` needs. It reads no tensor.
TILEWRIGHT_API std::size_t packed_size(const PackArguments& arguments);

/// Packs into host memory that is aligned to 16 bytes, and returns views of it.
TILEWRIGHT_API PackedWeights pack_weights(const PackArguments& arguments,
                                          std::span<std::byte> memory);

}  // namespace tilewright
