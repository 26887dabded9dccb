// Arithmetic instructions that CUDA C++ does not expose as they are.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

/// Within 2 ulp. Results below 2^-126 become zero.
TW_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TW_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 1 ulp.
TW_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within a relative 2^-11, so for 16-bit results only. It saturates at +-1 and never overflows.
TW_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// To between -limit and limit. fminf() and fmaxf() would turn NaN into one of those.
TW_DEVICE float clamp_keeping_nan(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(limit), "f"(-limit));
  return x;
}

/// A word's two low bytes, or its two high ones, each extended by its sign to 16 bits.
TW_DEVICE std::uint32_t sign_extend_bytes(std::uint32_t word, bool high) {
  std::uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(high ? 0xB3A2 : 0x9180));
  return pair;
}

/// A word's two low e4m3 values, or its two high ones (sm_89 and later). Taken apart in this way,
/// the high ones need no shift.
TW_DEVICE std::uint32_t e4m3_to_halves(std::uint32_t word, bool high) {
  std::uint16_t parts[2];
  std::uint32_t pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(parts[0]), "=h"(parts[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(parts[high ? 1 : 0]));
  return pair;
}

}  // namespace tilewright::ptx
