// Widens fp8 values to 16 bits, exactly, and rounds results to fp8.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/tile/element.cuh"

namespace tilewright::cuda {

/// Two of a word's four fp8 values: its low pair or its high one.
template <class Element, bool IsE4M3>
TW_DEVICE std::uint32_t widen_pair(std::uint32_t word, bool high) {
  if constexpr (kIsHalf<Element> && IsE4M3) {
#if __CUDA_ARCH__ >= 890
    const std::uint32_t pair = ptx::e4m3_to_halves(word, high);
#else
    // With no instruction for it, the bits are moved into place, and a product corrects the
    // exponent's bias, for subnormals too. Only NaN carries into the exponent's top bit.
    const std::uint32_t placed = (ptx::sign_extend_bytes(word, high) << 7) & 0xBF80BF80U;
    const std::uint32_t marked = placed | ((placed + 0x00800080U) & 0x40004000U);
    const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(marked), __float2half2_rn(256));
#endif
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else if constexpr (kIsHalf<Element>) {
    return __byte_perm(word, 0, high ? 0x3424 : 0x1404);  // e5m2 is the top byte of an fp16.
  } else {
    // No instruction converts to bf16. Moving the bits into place would make NaN a number.
    const std::uint32_t halves = widen_pair<Half, IsE4M3>(word, high);
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
    return pack<Element>(pair.x, pair.y);
  }
}

/// Eight values: a 16-byte chunk of a shared tile.
template <class Element, bool IsE4M3>
TW_DEVICE uint4 widen(std::uint32_t low, std::uint32_t high) {
  return {widen_pair<Element, IsE4M3>(low, false), widen_pair<Element, IsE4M3>(low, true),
          widen_pair<Element, IsE4M3>(high, false), widen_pair<Element, IsE4M3>(high, true)};
}

/// Finite values saturate. The instruction would saturate an infinity too, so 0 x inf makes it NaN.
TW_DEVICE std::uint16_t pack_float8(float low, float high, __nv_fp8_interpretation_t format) {
  return __nv_cvt_float2_to_fp8x2({fmaf(low, 0.0F, low), fmaf(high, 0.0F, high)}, __NV_SATFINITE,
                                  format);
}

TW_DEVICE std::uint16_t pack_float8(float low, float high, DType dtype) {
  return dtype == DType::kFloat8E4M3 ? pack_float8(low, high, __NV_E4M3)
                                     : pack_float8(low, high, __NV_E5M2);
}

}  // namespace tilewright::cuda
