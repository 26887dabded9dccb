// The widest vector of the instruction set being compiled for, and exp and tanh on it. The standard
// library's versions of those call the scalar function once a lane.
#pragma once

#include <bit>
#include <cstdint>
#include <experimental/simd>
#include <limits>
#include <numbers>

#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

namespace stdx = std::experimental;

using Vector = stdx::native_simd<float>;
constexpr int kLanes = Vector::size();
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
static_assert(kLanes <= kMaxLanes);

[[gnu::always_inline]] static inline Vector load(const float* from) {
  return {from, stdx::element_aligned};
}
[[gnu::always_inline]] static inline void store(Vector value, float* to) {
  value.copy_to(to, stdx::element_aligned);
}

[[gnu::always_inline]] static inline Vector select(Vector::mask_type condition, Vector yes,
                                                   Vector no) {
  stdx::where(condition, no) = yes;
  return no;
}

/// If either is NaN, the first.
[[gnu::always_inline]] static inline Vector larger(Vector first, Vector second) {
  return select(first < second, second, first);
}

/// e^x = power * (1 + excess), where `power` is the nearest power of two.
struct Exponential {
  Vector power, excess;
};

/// For x <= 0. Below about -87.7, `power` is exactly 0. NaN stays NaN.
[[gnu::always_inline]] static inline Exponential split_exp(Vector x) {
  // Adding this rounds to an integer, and leaves it, biased as an exponent, in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  x = larger(x, -88.0F);
  const Vector rounded = (x * kLog2E) + kRounder;
  const Vector f = (x * kLog2E) - (rounded - kRounder);

  // A fit of (2^f - 1) / f on [-1/2, 1/2], with a relative error of 2e-8.
  Vector fit = (0.000153952526F * f) + 0.00133907003F;
  fit = (fit * f) + 0.00961826276F;
  fit = (fit * f) + 0.055503577F;
  fit = (fit * f) + 0.240226492F;
  fit = (fit * f) + std::numbers::ln2_v<float>;

  using Words = stdx::rebind_simd_t<std::uint32_t, Vector>;
  return {.power = std::bit_cast<Vector>(std::bit_cast<Words>(rounded) << 23), .excess = fit * f};
}

/// For x <= 0.
[[gnu::always_inline]] static inline Vector vector_exp(Vector x) {
  const auto [power, excess] = split_exp(x);
  return (power * excess) + power;
}

/// From e^(-2|x|) - 1, which cannot overflow, and keeps its relative accuracy near 0.
[[gnu::always_inline]] static inline Vector vector_tanh(Vector x) {
  const auto [power, excess] = split_exp(-2.0F * larger(x, -x));
  const Vector less_one = (power * excess) + (power - 1.0F);
  const Vector negative = less_one / (less_one + 2.0F);
  return select(x < 0.0F, negative, -negative);
}

}  // namespace tilewright::cpu
