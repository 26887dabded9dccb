// A GEMM's inner loops for packed 4-bit weights. A step takes one vector of words from a row of
// codes, and makes a vector of weights from each nibble: see PackedReader for their order.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/floats.h"
#include "cpu/simd/vector.h"
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/packed/layout.h"

namespace tilewright::cpu {
namespace {

using Words = std::uint32_t __attribute__((vector_size(sizeof(Vector))));

constexpr int kStepCodes = kWordCodes * kLanes;
constexpr int kStepBytes = sizeof(Words);

/// A field in the lower 16 bits of each word, less `zero`, with no conversion from an integer.
/// Under an exponent that makes the field's last place worth 2^-`point`, the bits are a float
/// already: a power of two, plus the field. Every step is exact.
[[gnu::always_inline]] inline Vector field_less(Words words, int shift, std::uint32_t mask,
                                                int point, Vector zero) {
  const std::uint32_t power = (host::kFloatBias + host::kFloatMantissa - shift - point)
                              << host::kFloatMantissa;
  // All of a word's fields share the OR, so each costs one AND.
  Words ones_above = words | 0xFFFF0000;
#ifdef __x86_64__
  asm("" : "+v"(ones_above));  // Or the compiler would rewrite it as an AND and an OR for each.
#endif
  return std::bit_cast<Vector>(ones_above & (power | (mask << shift))) -
         (zero + std::bit_cast<float>(power));
}

/// A policy turns a step's words into numbers, which are not yet scaled.
template <bool kWithZeros>
class Int4 {
 public:
  static constexpr bool kHasZeros = kWithZeros;
  static constexpr int kScalesInChunk = 1;

  Int4() = default;
  [[gnu::always_inline]] Int4(Words words, Vector zero) : words_(words), zero_(zero) {}

  [[gnu::always_inline]] Vector operator[](int nibble) const {
    return field_less(nibble < 4 ? words_ : words_ >> 16, 4 * (nibble % 4), 0xF, 0, zero_);
  }

 private:
  Words words_;
  Vector zero_;
};

template <int kScales>
class E2m1 {
 public:
  static constexpr bool kHasZeros = false;
  static constexpr int kScalesInChunk = kScales;

  E2m1() = default;
  [[gnu::always_inline]] E2m1(Words words, Vector /*zero*/)
      : bytes_{look_up(words & 0x0F0F0F0F), look_up((words >> 4) & 0x0F0F0F0F)} {}

  [[gnu::always_inline]] Vector operator[](int nibble) const {
    const Words bytes = bytes_[nibble % 2];
    return field_less(nibble < 4 ? bytes : bytes >> 16, 8 * (nibble / 2 % 2), 0xFF, 1, 6.0F);
  }

 private:
  /// Each byte's code becomes 2 * (its value + 6).
  [[gnu::always_inline]] static Words look_up(Words codes) {
    using Table = std::uint8_t __attribute__((vector_size(16)));
    constexpr Table kTable{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#ifdef __AVX512BW__
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(kTable)), __m512i(codes)));
#elif defined(__AVX2__)
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(kTable)), __m256i(codes)));
#else
    auto bytes = std::bit_cast<std::array<std::uint8_t, kStepBytes> >(codes);
    for (std::uint8_t& byte : bytes) byte = kTable[byte];
    return std::bit_cast<Words>(bytes);
#endif
  }

  Words bytes_[2];  // NOLINT(modernize-avoid-c-arrays): a template would drop the vector's size.
};

/// Each lane's scale or zero, for the step at k. `values` are one row's in a panel.
[[gnu::always_inline]] inline Vector by_lane(const float* values, int k, int group_shift) {
  const auto of_chunk = [&](int chunk) -> Vector {
    return values[std::ptrdiff_t{(k + (chunk * kChunkCodes)) >> group_shift} * kPackedPanel];
  };
  const Vector chunks([](auto lane) { return static_cast<float>(lane / kChunkWords); });
  Vector result = of_chunk(0);
#pragma GCC unroll 4
  for (int chunk = 1; chunk < kLanes / kChunkWords; ++chunk)
    result = select(chunks == static_cast<float>(chunk), of_chunk(chunk), result);
  return result;
}

/// One step of one row. Nibbles 0, 1, 4 and 5 hold a chunk's first half, and the rest its second.
template <class Codes>
struct Step {
  static constexpr int half_of(int nibble) { return nibble / 2 % 2; }

  Step() = default;
  [[gnu::always_inline]] Step(const PackedSlice& b, int row, int k, int bytes) {
    const std::uint8_t* stored = b.codes + (row * b.stride) + (k / 2);
    // The rows ahead, so that memory is never idle.
    __builtin_prefetch(stored + (kRowsAhead * b.stride));
    Words words{};
    std::memcpy(&words, stored, bytes);
    codes = Codes(words, Codes::kHasZeros ? by_lane(b.zeros + row, k, b.group_shift)
                                          : Vector(static_cast<float>(kUsualZero)));
  }

  [[gnu::always_inline]] static Vector scale(const PackedSlice& b, int row, int k, int half) {
    const int start = Codes::kScalesInChunk == 2 ? half * kChunkCodes / 2 : 0;
    return by_lane(b.scales + row, k + start, b.group_shift);
  }

  static constexpr int kRowsAhead = 8;
  Codes codes;
};

/// Calls `visit(k, bytes)`. Only a row's last step may have less than a vector of bytes.
[[gnu::always_inline]] inline void for_each_step(const PackedSlice& b, auto visit) {
  const int whole = b.bytes / kStepBytes * kStepCodes;
  for (int k = 0; k < whole; k += kStepCodes) visit(k, kStepBytes);
  if (b.bytes % kStepBytes != 0) visit(whole, b.bytes % kStepBytes);
}

template <class Codes>
void widen_row(const PackedSlice b, int row, float* to) {
  using Step = Step<Codes>;
  for_each_step(b, [&](int k, int bytes) __attribute__((always_inline)) {
    const Step step(b, row, k, bytes);
    const std::array scales{Step::scale(b, row, k, 0), Step::scale(b, row, k, 1)};
#pragma GCC unroll 8
    for (int nibble = 0; nibble < kWordCodes; ++nibble)
      store(step.codes[nibble] * scales[Step::half_of(nibble)], to + k + (nibble * kLanes));
  });
}

/// Scales multiply a step's sums, and not its weights.
template <class Codes>
[[gnu::always_inline]] inline float dot(const float* a, const PackedSlice& b, int row) {
  using Step = Step<Codes>;
  Vector total = 0;
  for_each_step(b, [&](int k, int bytes) __attribute__((always_inline)) {
    const Step step(b, row, k, bytes);
    std::array<Vector, 2> sums;
#pragma GCC unroll 8
    for (int nibble = 0; nibble < kWordCodes; ++nibble) {
      const Vector term = step.codes[nibble] * load(a + k + (nibble * kLanes));
      Vector& sum = sums[Step::half_of(nibble)];
      sum = nibble == 0 || nibble == 2 ? term : sum + term;
    }
    if constexpr (Codes::kScalesInChunk == 2) {
      total += sums[0] * Step::scale(b, row, k, 0);
      total += sums[1] * Step::scale(b, row, k, 1);
    } else {
      total += (sums[0] + sums[1]) * Step::scale(b, row, k, 0);
    }
  });
  return stdx::reduce(total);
}

template <class Codes>
void add_packed_dots(const Slice a, const PackedSlice b, float* acc, std::ptrdiff_t stride) {
  for (int column = 0; column < b.rows; ++column) {
    for (int row = 0; row < a.rows; ++row)
      acc[(row * stride) + column] += dot<Codes>(a.data + (row * a.stride), b, column);
  }
}

[[gnu::always_inline]] inline void with_policy(const PackedSlice& b, auto run) {
  if (b.format == WeightFormat::kMxfp4) {
    run(E2m1<1>{});
  } else if (b.format == WeightFormat::kNvfp4) {
    run(E2m1<2>{});
  } else if (b.zeros != nullptr) {
    run(Int4<true>{});
  } else {
    run(Int4<false>{});
  }
}

}  // namespace

static void widen(const PackedSlice& b, int row, float* to) {
  with_policy(b, [&]<class Codes>(Codes /*policy*/) { widen_row<Codes>(b, row, to); });
}

static void stream_packed_dots(const Slice& a, const PackedSlice& b, float* acc, int stride) {
  with_policy(b, [&]<class Codes>(Codes /*policy*/) { add_packed_dots<Codes>(a, b, acc, stride); });
}

}  // namespace tilewright::cpu
