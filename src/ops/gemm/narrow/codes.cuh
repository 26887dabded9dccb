// Turns the codes of narrow weights into pairs of fp16 or bf16, exactly. The conversion unit is
// slow, so a code's bits are moved to where they already mean a number, and one multiplication or
// FMA makes that the right one.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/tile/element.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/gemm/narrow/layout.h"

namespace tilewright::cuda::narrow_gemm {

/// A 16-bit pattern in both halves of a word.
TW_HOST_DEVICE constexpr std::uint32_t both(std::uint32_t bits) { return bits * 0x10001U; }

/// Two 16-bit values in a register.
template <class Element>
struct Pair {
  std::uint32_t bits;

  static TW_DEVICE Pair of(float low, float high) { return {pack<Element>(low, high)}; }
  /// Twice a number that is exact and normal in Element. The compiler cannot fold a conversion.
  static consteval Pair constant(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t half =
        ((wide >> 16) & 0x8000) | (((wide & 0x7FFFFFFF) >> 13) - (112 << 10));
    return {both(kIsHalf<Element> ? half : wide >> 16)};
  }

  /// One of the two, twice. It costs nothing: instructions choose their operands' halves.
  [[nodiscard]] TW_DEVICE Pair twice(int half) const {
    if constexpr (kIsHalf<Element>) {
      return from(half == 0 ? __low2half2(vector()) : __high2half2(vector()));
    } else {
      return from(half == 0 ? __low2bfloat162(vector()) : __high2bfloat162(vector()));
    }
  }

  friend TW_DEVICE Pair operator*(Pair a, Pair b) { return from(__hmul2(a.vector(), b.vector())); }
  friend TW_DEVICE Pair operator+(Pair a, Pair b) { return from(__hadd2(a.vector(), b.vector())); }
  friend TW_DEVICE Pair operator-(Pair a, Pair b) { return from(__hsub2(a.vector(), b.vector())); }
  [[nodiscard]] TW_DEVICE Pair fma(Pair factor, Pair term) const {
    return from(__hfma2(vector(), factor.vector(), term.vector()));
  }

 private:
  using Vector = std::conditional_t<kIsHalf<Element>, __half2, __nv_bfloat162>;

  [[nodiscard]] TW_DEVICE Vector vector() const { return reinterpret_cast<const Vector&>(bits); }
  static TW_DEVICE Pair from(const Vector& two) {
    return {reinterpret_cast<const std::uint32_t&>(two)};
  }
};

/// The bits of `ones` where the mask is set, and of `zeros` elsewhere. The compiler would take two
/// instructions for it wherever two of the three are constants.
TW_DEVICE std::uint32_t select(std::uint32_t mask, std::uint32_t ones, std::uint32_t zeros) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(ones), "r"(zeros));
  return result;
}

/// In fp16 a nibble goes under an exponent that makes its last place worth 1. bf16's mantissa is
/// too short for the second nibble of a byte, but a bf16's whole low byte counts in equal steps of
/// 2^-133. Either way, one shift serves a word.
template <class Element>
struct Int4 {
  /// What the results must be multiplied by.
  static constexpr float kUnit = kIsHalf<Element> ? 1.0F : 0x1p6F;

  /// As offsets(), where every zero is 8.
  static constexpr Pair<Element> kUsualOffsets =
      Pair<Element>::constant(kIsHalf<Element> ? -1024.0F - kUsualZero : -kUsualZero / kUnit);

  /// For widen(), from the zeros of two columns, each in its half of a word.
  static TW_DEVICE Pair<Element> offsets(std::uint32_t zeros) {
    using P = Pair<Element>;
    return kIsHalf<Element> ? P{zeros | both(0xE400)} : P{zeros} * P::constant(-0x1p127F);
  }

  /// The j-th pair of a word, less the zero of the first or second column.
  static TW_DEVICE Pair<Element> widen(std::uint32_t word, int j, Pair<Element> offsets, int half) {
    using P = Pair<Element>;
    const std::uint32_t bytes = word >> (j / 2 * 8);
    const std::uint32_t mask = both(0xF << (j % 2 * 4));
    if constexpr (kIsHalf<Element>) {
      const P anchored{select(mask, bytes, both(0x6400))};
      return j % 2 == 0 ? anchored + offsets.twice(half)
                        : anchored.fma(P::constant(0x1p-4F),
                                       (offsets + P::constant(1024 - 64)).twice(half));
    } else {
      return P{bytes & mask}.fma(j % 2 == 0 ? P::constant(0x1p127F) : P::constant(0x1p123F),
                                 offsets.twice(half));
    }
  }
};

/// e2m1's exponent and mantissa go to the lowest bits of the wider exponent and the highest of its
/// mantissa, which is right for its subnormals too.
template <class Element>
struct E2m1 {
  static constexpr float kUnit = kIsHalf<Element> ? 0x1p14F : 0x1p126F;

  /// The j-th pair of a word. Two pairs have their signs moved by one shift, if they lie so far
  /// apart that no sign lands on the other's magnitude.
  static TW_DEVICE Pair<Element> widen(std::uint32_t word, int j) {
    constexpr int kMagnitude = kIsHalf<Element> ? 9 : 6;
    constexpr int kApart = kIsHalf<Element> ? 2 : 1;
    const int upper = j | kApart;
    const int shift = kMagnitude - (4 * upper);
    const std::uint32_t two =
        select(both(0x8000 | (0x8000 >> (4 * kApart))), word << (12 - (4 * upper)),
               shift >= 0 ? word << shift : word >> -shift);
    return {(two << (4 * (upper - j))) & both(0x8000 | (7 << kMagnitude))};
  }
};

/// Two 8-bit codes, from the low half of a word.
template <class Element, Format kFormat>
TW_DEVICE Pair<Element> widen_bytes(std::uint32_t two) {
  using P = Pair<Element>;
  if constexpr (kFormat != Format::kInt8) {
    return {widen_pair<Element, kFormat == Format::kE4M3>(two, /*high=*/false)};
  } else {
    // The low seven bits count up from an anchor, and the sign raises the anchor by 128.
    constexpr std::uint32_t kAnchor = both(kIsHalf<Element> ? 0x6400 : 0x4300);
    const std::uint32_t spread = __byte_perm(two, 0, 0x4140);
    return P{select(both(0x7F), spread, kAnchor)} - P{select(both(0x80), spread, kAnchor)};
  }
}

/// Whether Widener::rounded() can take a format. MXFP4's scales go far past fp16's range.
template <class Element>
TW_HOST_DEVICE constexpr bool can_round(Format format) {
  return !kIsHalf<Element> || format != Format::kMxfp4;
}

/// Calls use.operator()<format>(), for a format that is known only at run time.
template <class Use>
TW_DEVICE void with_format(Format format, Use use) {
  using enum Format;
  if (format == kInt4) return use.template operator()<kInt4>();
  if (format == kInt4Zeros) return use.template operator()<kInt4Zeros>();
  if (format == kMxfp4) return use.template operator()<kMxfp4>();
  if (format == kNvfp4) return use.template operator()<kNvfp4>();
  if (format == kE4M3) return use.template operator()<kE4M3>();
  if (format == kE5M2) return use.template operator()<kE5M2>();
  use.template operator()<kInt8>();
}

}  // namespace tilewright::cuda::narrow_gemm
