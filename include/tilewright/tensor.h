// A plain view of memory that the caller owns: the only tensor type in the API.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <variant>

#include "tilewright/export.h"

namespace tilewright {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E8M0,  ///< 2^(byte - 127), or NaN for 255. Only block scales have this type.
  kUInt8,       ///< Bytes that a format gives a meaning, such as pairs of 4-bit codes.
};

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    case DType::kInt32:
    case DType::kFloat32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

/// The type's name as PyTorch spells it, such as "bfloat16".
TILEWRIGHT_API std::string_view name_of(DType dtype);

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::kCuda, .index = index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  ///< In elements.

  /// A row-major view with no gaps.
  TILEWRIGHT_API static TensorView contiguous(void* data, DType dtype,
                                              std::initializer_list<std::int64_t> shape,
                                              Device device = Device::cpu());

  /// The same memory with two dimensions exchanged: [B,S,H,D] becomes [B,H,S,D].
  [[nodiscard]] TILEWRIGHT_API TensorView transposed(int first, int second) const;
};

/// Stored value x scale = true value. A tensor of scales is fp32; a product's block scales may
/// also be bf16 or e8m0.
using Scale = std::variant<float, TensorView>;

}  // namespace tilewright
