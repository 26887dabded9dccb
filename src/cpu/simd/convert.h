// Moves rows between a caller's tensors and fp32. The compiler vectorises the unit-stride loops.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/floats.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

namespace {

/// A number from 0 to 255. A plain std::uint8_t stands for a bool here.
struct Byte {
  std::uint8_t value;

  [[gnu::always_inline]] explicit operator float() const { return value; }
};

}  // namespace

template <class T>
[[gnu::always_inline]] static inline float widen(T value) {
  if constexpr (std::is_same_v<T, std::uint8_t>) {
    return std::bit_cast<float>(
        host::choose(value != 0, 0, host::kFloatInfinity | ~host::kFloatMagnitude));
  } else if constexpr (std::is_same_v<T, double>) {
    // An fp64 mask of the lowest finite value lowers a logit, but does not hide its key.
    constexpr double kLargest = std::numeric_limits<float>::max();
    constexpr double kEndless = std::numeric_limits<double>::infinity();
    if (value > kLargest && value < kEndless) value = kLargest;
    if (value < -kLargest && value > -kEndless) value = -kLargest;
  }
  return static_cast<float>(value);
}

/// Converts what it can with the processor's own fp16 instructions, and says how many that was.
/// std::experimental::simd has no 16-bit floats.
template <class T>
static int read_natively([[maybe_unused]] const T* from, [[maybe_unused]] int count,
                         [[maybe_unused]] float* to) {
  int done = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<T, host::Float16>) {
    for (; done + 8 <= count; done += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
      _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<T, host::Float8E4M3> || std::is_same_v<T, host::Float8E5M2>) {
    for (; done + 8 <= count; done += 8) {
      const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from + done));
      __m128i halves = _mm_unpacklo_epi8(_mm_setzero_si128(), bytes);  // e5m2 is fp16's upper byte.
      if constexpr (std::is_same_v<T, host::Float8E4M3>) {
        // Make room for a fifth exponent bit, which is set only in NaN; then mend the bias.
        halves = _mm_srai_epi16(halves, 1);
        const __m128i magnitude = _mm_and_si128(halves, _mm_set1_epi16(0x3F80));
        const __m128i nan = _mm_cmpeq_epi16(magnitude, _mm_set1_epi16(0x3F80));
        halves = _mm_or_si128(_mm_andnot_si128(_mm_set1_epi16(0x4000), halves), nan);
        _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves) * 256.0F);
      } else {
        _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
      }
    }
  }
#endif
  return done;
}

static void read(const Row& from, float* to) {
  const auto convert = [to, count = from.count, stride = from.stride](const auto* data) {
    if (stride == 1) {
      for (int i = read_natively(data, count, to); i < count; ++i) to[i] = widen(data[i]);
    } else {
      for (int i = 0; i < count; ++i) to[i] = widen(data[i * stride]);
    }
  };
  if (from.dtype == DType::kBool) {
    convert(static_cast<const std::uint8_t*>(from.data));
  } else if (from.dtype == DType::kInt8) {
    convert(static_cast<const std::int8_t*>(from.data));
  } else if (from.dtype == DType::kUInt8) {
    convert(static_cast<const Byte*>(from.data));
  } else if (from.dtype == DType::kFloat8E8M0) {
    convert(static_cast<const host::Float8E8M0*>(from.data));
  } else {
    host::with_floats(from.dtype, from.data, convert);
  }
}

static void write(const float* from, const Row& to) {
  host::with_floats(to.dtype, to.data,
                    [from, count = to.count, stride = to.stride]<class T>(T* data) {
                      if (stride == 1) {
                        for (int i = 0; i < count; ++i) data[i] = T(from[i]);
                      } else {
                        for (int i = 0; i < count; ++i) data[i * stride] = T(from[i]);
                      }
                    });
}

}  // namespace tilewright::cpu
