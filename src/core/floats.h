// The narrow float types on the host. Conversions choose between values instead of branching, so
// that loops over them vectorise. They are always inlined: the CPU back end compiles them for
// several instruction sets, and the linker must have no copy to share among those.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "tilewright/tensor.h"

namespace tilewright::host {

inline constexpr int kFloatMantissa = 23;
inline constexpr int kFloatBias = 127;
inline constexpr std::int32_t kFloatInfinity = 0x7F800000;
inline constexpr std::int32_t kFloatMagnitude = 0x7FFFFFFF;

/// With `?:`, a compiler must assume that float arithmetic may trap, and keeps the branch.
[[gnu::always_inline]] constexpr std::int32_t choose(bool condition, std::int32_t yes,
                                                     std::int32_t no) {
  const std::int32_t mask = -static_cast<std::int32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

/// A binary float format. Codes are given without the sign bit.
struct Format {
  int bits, mantissa, bias;
  std::int32_t largest;   ///< The last finite code.
  std::int32_t overflow;  ///< What larger finite values become: infinity, or `largest`.
};

/// A float with fewer exponent bits than fp32. Conversion to it rounds to nearest even. In a format
/// that saturates, an infinity becomes NaN, so that it cannot pass for a number.
template <Format kFormat>
struct Minifloat {
  using Bits = std::conditional_t<kFormat.bits == 8, std::uint8_t, std::uint16_t>;

  static constexpr int kShift = kFloatMantissa - kFormat.mantissa;
  static constexpr std::int32_t kNan = (1 << (kFormat.bits - 1)) - 1;
  static constexpr std::int32_t kRebias = (kFloatBias - kFormat.bias) << kFloatMantissa;
  static constexpr std::int32_t kSmallestNormal = kRebias + (1 << kFloatMantissa);
  /// The power of two whose last place is worth one subnormal step.
  static constexpr std::int32_t kAnchor = kSmallestNormal + (kShift << kFloatMantissa);

  Bits bits;

  Minifloat() = default;

  [[gnu::always_inline]] constexpr explicit Minifloat(float value) {
    const auto word = std::bit_cast<std::int32_t>(value);
    const std::int32_t magnitude = word & kFloatMagnitude;
    const float anchored = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kAnchor);
    const std::int32_t subnormal = std::bit_cast<std::int32_t>(anchored) - kAnchor;
    const std::int32_t half = (1 << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1);
    const std::int32_t normal = (magnitude - kRebias + half) >> kShift;
    std::int32_t code = choose(magnitude < kSmallestNormal, subnormal, normal);
    code = choose(code > kFormat.largest, kFormat.overflow, code);
    constexpr bool kSaturates = kFormat.overflow == kFormat.largest;
    code = choose(magnitude > kFloatInfinity - (kSaturates ? 1 : 0), kNan, code);
    bits = static_cast<Bits>(code | choose(word < 0, kNan + 1, 0));
  }

  [[gnu::always_inline]] constexpr explicit operator float() const {
    const std::int32_t code = bits & kNan;
    const float subnormal = std::bit_cast<float>(kAnchor + code) - std::bit_cast<float>(kAnchor);
    std::int32_t word = choose(code < (1 << kFormat.mantissa),
                               std::bit_cast<std::int32_t>(subnormal), (code << kShift) + kRebias);
    word |= choose(code > kFormat.largest, kFloatInfinity, 0);
    return std::bit_cast<float>(word | choose(bits > kNan, ~kFloatMagnitude, 0));
  }
};

using Float16 = Minifloat<Format{
    .bits = 16, .mantissa = 10, .bias = 15, .largest = 0x7BFF, .overflow = 0x7C00}>;
using Float8E4M3 =
    Minifloat<Format{.bits = 8, .mantissa = 3, .bias = 7, .largest = 0x7E, .overflow = 0x7E}>;
using Float8E5M2 =
    Minifloat<Format{.bits = 8, .mantissa = 2, .bias = 15, .largest = 0x7B, .overflow = 0x7B}>;

/// The upper half of an fp32. Conversion to it rounds to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;

  [[gnu::always_inline]] constexpr explicit BFloat16(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const auto rounded = static_cast<std::int32_t>((word + 0x7FFF + ((word >> 16) & 1)) >> 16);
    bits = static_cast<std::uint16_t>(
        choose((word & kFloatMagnitude) > kFloatInfinity, 0x7FFF, rounded));
  }

  [[gnu::always_inline]] constexpr explicit operator float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

/// An fp32's exponent, but that 0 stands for 2^-127 and 255 for NaN. It is only ever read.
struct Float8E8M0 {
  std::uint8_t bits;

  [[gnu::always_inline]] constexpr explicit operator float() const {
    const std::int32_t half = choose(bits == 0 || bits == 255, 1 << (kFloatMantissa - 1), 0);
    return std::bit_cast<float>((std::int32_t{bits} << kFloatMantissa) | half);
  }
};

/// Calls `function` with `data` as a pointer to the float type that `dtype` names.
template <class Function>
[[gnu::always_inline]] inline auto with_floats(DType dtype, void* data, Function function) {
  switch (dtype) {
    case DType::kFloat8E4M3:
      return function(static_cast<Float8E4M3*>(data));
    case DType::kFloat8E5M2:
      return function(static_cast<Float8E5M2*>(data));
    case DType::kFloat16:
      return function(static_cast<Float16*>(data));
    case DType::kBFloat16:
      return function(static_cast<BFloat16*>(data));
    case DType::kFloat64:
      return function(static_cast<double*>(data));
    default:
      return function(static_cast<float*>(data));
  }
}

/// One element of a tensor of any float type. `Tensor` has `data` and `dtype`.
template <class Tensor>
double load(const Tensor& tensor, std::int64_t offset) {
  return with_floats(tensor.dtype, tensor.data, [offset]<class T>(const T* data) -> double {
    if constexpr (std::is_floating_point_v<T>) {
      return data[offset];
    } else {
      return static_cast<float>(data[offset]);
    }
  });
}

/// Narrow types are reached through fp32, as they are in every kernel.
template <class Tensor>
void store(const Tensor& tensor, std::int64_t offset, double value) {
  with_floats(tensor.dtype, tensor.data, [offset, value]<class T>(T* data) {
    if constexpr (std::is_floating_point_v<T>) {
      data[offset] = static_cast<T>(value);
    } else {
      constexpr double kLargest = std::numeric_limits<float>::max();
      data[offset] = T(static_cast<float>(
          std::isfinite(value) ? std::clamp(value, -kLargest, kLargest) : value));
    }
  });
}

}  // namespace tilewright::host
