// A GEMM's inner loops for packed 4-bit weights. A step takes one vector of words from a row of
// codes, and makes a vector of weights from each nibble: see PackedReader for their order.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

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

/// This and E2m1 turn a vector of words into numbers, which are not yet scaled.
template <bool kWithZeros>
class Int4 {
 public:
  static constexpr bool kHasZeros = kWithZeros;
  static constexpr int kScalesInChunk = 1;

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
    auto bytes = std::bit_cast<std::array<std::uint8_t, kStepBytes>>(codes);
    for (std::uint8_t& byte : bytes) byte = kTable[byte];
    return std::bit_cast<Words>(bytes);
#endif
  }

  Words bytes_[2];  // NOLINT(modernize-avoid-c-arrays): a template would drop the vector's size.
};

/// One vector of words in a row of a slice. Under `kOneGroup`, all its weights share a scale.
template <class Codes, bool kOneGroup>
class Step {
 public:
  /// Only a row's last step may have less than a vector of `bytes`.
  [[gnu::always_inline]] Step(const PackedSlice& b, int row, std::size_t k, int bytes)
      : b_(b), stored_(b.codes + (row * b.stride) + (k / 2)), row_(row), bytes_(bytes), k_(k) {}

  /// Fetches the same step of a later row, so that memory is never idle.
  [[gnu::always_inline]] void prefetch(int rows_ahead) const {
    __builtin_prefetch(stored_ + (rows_ahead * b_.stride));
  }

  [[nodiscard, gnu::always_inline]] Codes codes() const {
    Words words{};
    std::memcpy(&words, stored_, bytes_);
    return {words, Codes::kHasZeros ? by_lane(b_.zeros, 0) : Vector(kUsualZero)};
  }

  /// For the first half of each chunk, or the second.
  [[nodiscard, gnu::always_inline]] Vector scale(int half) const {
    return by_lane(b_.scales, Codes::kScalesInChunk == 2 ? half * kChunkCodes / 2 : 0);
  }

 private:
  /// The value of the group that holds place `start` of each lane's chunk.
  [[nodiscard, gnu::always_inline]] Vector by_lane(const float* values, int start) const {
    const auto of_chunk = [&](int chunk) -> Vector {
      const std::size_t group = (k_ + (chunk * kChunkCodes) + start) >> b_.group_shift;
      return values[(group * kPackedPanelStride) + row_];
    };
    const Vector lanes([](auto lane) { return static_cast<float>(lane); });
    Vector result = of_chunk(0);
#pragma GCC unroll 4
    for (int chunk = 1; chunk < (kOneGroup ? 1 : kLanes / kChunkWords); ++chunk)
      result = select(lanes >= static_cast<float>(chunk * kChunkWords), of_chunk(chunk), result);
    return result;
  }

  const PackedSlice& b_;
  const std::uint8_t* stored_;
  int row_, bytes_;
  std::size_t k_;
};

/// Nibbles 0, 1, 4 and 5 hold a chunk's first half, and the rest its second.
constexpr int half_of(int nibble) { return nibble / 2 % 2; }
constexpr int nibble_of(int half, int index) {
  return (2 * half) + (index % 2) + (4 * (index / 2));
}

template <class Step>
[[gnu::always_inline]] inline void for_each_step(const PackedSlice& b, int row, auto visit) {
  const std::size_t whole = static_cast<std::size_t>(b.bytes / kStepBytes) * kStepCodes;
  for (std::size_t k = 0; k < whole; k += kStepCodes) visit(Step(b, row, k, kStepBytes), k);
  if (b.bytes % kStepBytes != 0) visit(Step(b, row, whole, b.bytes % kStepBytes), whole);
}

template <class Step>
void widen_row(const PackedSlice b, int row, float* to) {
  for_each_step<Step>(b, row, [&](const Step& step, std::size_t k) __attribute__((always_inline)) {
    step.prefetch(2 * kDotColumns);
    const auto codes = step.codes();
    const std::array scales{step.scale(0), step.scale(1)};
#pragma GCC unroll 8
    for (int nibble = 0; nibble < kWordCodes; ++nibble)
      store(codes[nibble] * scales[half_of(nibble)], to + k + (nibble * kLanes));
  });
}

/// Scales multiply a step's sums, and not its weights.
template <class Step, int kRows>
void add_packed_dots(const Slice a, const PackedSlice b, float* acc, std::ptrdiff_t stride) {
  constexpr int kChains = kRows == 1 ? 2 : 1;  // A lone row's FMAs would wait for one another.
  for (int column = 0; column < b.rows; ++column) {
    std::array<std::array<Vector, kChains>, kRows> totals{};
    for_each_step<Step>(
        b, column, [&](const Step& step, std::size_t k) __attribute__((always_inline)) {
          step.prefetch(2 * kRows);
          const auto codes = step.codes();
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            std::array<Vector, kRows> sums;
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) {
              const int nibble = nibble_of(half, i);
              const Vector weights = codes[nibble];
#pragma GCC unroll 4
              for (int row = 0; row < kRows; ++row) {
                const Vector term =
                    weights * load(a.data + (row * a.stride) + k + (nibble * kLanes));
                sums[row] = i == 0 ? term : sums[row] + term;
              }
            }
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row)
              totals[row][half % kChains] += sums[row] * step.scale(half);
          }
        });
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      if constexpr (kChains == 2) totals[row][0] += totals[row][1];
      acc[(row * stride) + column] += stdx::reduce(totals[row][0]);
    }
  }
}

template <class Codes, bool kOneGroup = false>
constexpr std::type_identity<Step<Codes, kOneGroup>> kPolicy;

[[gnu::always_inline]] inline void with_policy(const PackedSlice& b, auto run) {
  const bool one_group = 1 << b.group_shift >= kStepCodes;
  if (b.format == WeightFormat::kMxfp4) {
    run(kPolicy<E2m1<1>>);
  } else if (b.format == WeightFormat::kNvfp4) {
    run(kPolicy<E2m1<2>>);
  } else if (b.zeros != nullptr) {
    one_group ? run(kPolicy<Int4<true>, true>) : run(kPolicy<Int4<true>>);
  } else {
    one_group ? run(kPolicy<Int4<false>, true>) : run(kPolicy<Int4<false>>);
  }
}

}  // namespace

static void widen(const PackedSlice& b, int row, float* to) {
  with_policy(
      b, [&]<class Step>(std::type_identity<Step> /*policy*/) { widen_row<Step>(b, row, to); });
}

static void stream_packed_dots(const Slice& a, const PackedSlice& b, float* acc, int stride) {
  with_policy(b, [&]<class Step>(std::type_identity<Step> /*policy*/) {
    constexpr std::array<decltype(&add_packed_dots<Step, 1>), kFewPackedRows> kByRows{
        add_packed_dots<Step, 1>, add_packed_dots<Step, 2>, add_packed_dots<Step, 3>,
        add_packed_dots<Step, 4>};
    kByRows[a.rows - 1](a, b, acc, stride);
  });
}

}  // namespace tilewright::cpu
