// Eight neighbouring elements of a row: the unit in which kernels without TMA move data. A whole,
// aligned chunk is one vector access (two in fp32); any other goes element by element.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/host_device.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/float8.cuh"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

using Float8E4M3 = __nv_fp8_e4m3;
using Float8E5M2 = __nv_fp8_e5m2;

inline constexpr int kChunkSize = 8;

template <class Element>
struct alignas(sizeof(Element) == 1 ? 8 : 16) Chunk {
  /// Words, not elements, so that a load need not land before its values are used.
  std::uint32_t words[kChunkSize * sizeof(Element) / 4];

  /// Reads the first `count` elements, at most eight. The others are zeros.
  template <class Tensor>
  static TW_DEVICE Chunk load(const Tensor& tensor, std::int64_t offset, int count) {
    const Bits* from = static_cast<const Bits*>(tensor.data) + offset;
    if (is_vector(from, tensor.column, count)) return *reinterpret_cast<const Chunk*>(from);
    Chunk chunk{};
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      const std::uint32_t bits = i < count ? from[i * tensor.column] : 0;
      chunk.words[i / kPerWord] |= bits << shift(i);
    }
    return chunk;
  }

  /// Writes the first `count` elements, at most eight.
  template <class Tensor>
  TW_DEVICE void store(const Tensor& tensor, std::int64_t offset, int count) const {
    Bits* to = static_cast<Bits*>(tensor.data) + offset;
    if (is_vector(to, tensor.column, count)) {
      *reinterpret_cast<Chunk*>(to) = *this;
      return;
    }
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      if (i < count) to[i * tensor.column] = bits(i);
    }
  }

  /// Rounds to nearest even, and to fp8 as pack_float8() does.
  static TW_DEVICE Chunk from(const float (&values)[kChunkSize]) {
    Chunk chunk{};
    TW_UNROLL for (int i = 0; i < kChunkSize; i += 2) {
      if constexpr (sizeof(Element) == 4) {
        chunk.words[i] = __float_as_uint(values[i]);
        chunk.words[i + 1] = __float_as_uint(values[i + 1]);
      } else if constexpr (sizeof(Element) == 2) {
        chunk.words[i / 2] = pack<Element>(values[i], values[i + 1]);
      } else {
        const std::uint32_t pair = pack_float8(values[i], values[i + 1], kFloat8Format);
        chunk.words[i / 4] |= pair << shift(i);
      }
    }
    return chunk;
  }

  TW_DEVICE void to(float (&values)[kChunkSize]) const {
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      if constexpr (sizeof(Element) == 4) {
        values[i] = __uint_as_float(bits(i));
      } else if constexpr (sizeof(Element) == 1) {
        values[i] = __half2float(__nv_cvt_fp8_to_halfraw(bits(i), kFloat8Format));
      } else if constexpr (kIsHalf<Element>) {
        values[i] = __half2float(__ushort_as_half(bits(i)));
      } else {
        values[i] = __bfloat162float(__ushort_as_bfloat16(bits(i)));
      }
    }
  }

 private:
  using Bits =
      std::conditional_t<sizeof(Element) == 1, std::uint8_t,
                         std::conditional_t<sizeof(Element) == 2, std::uint16_t, std::uint32_t>>;
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr auto kFloat8Format = std::is_same_v<Element, Float8E4M3> ? __NV_E4M3 : __NV_E5M2;

  static TW_DEVICE int shift(int i) { return i % kPerWord * (32 / kPerWord); }
  [[nodiscard]] TW_DEVICE Bits bits(int i) const {
    return static_cast<Bits>(words[i / kPerWord] >> shift(i));
  }
  static TW_DEVICE bool is_vector(const void* address, std::int64_t stride, int count) {
    return stride == 1 && count >= kChunkSize &&
           reinterpret_cast<std::uintptr_t>(address) % alignof(Chunk) == 0;
  }
};

/// Stores the first `count` values in a tensor of Element, or of either fp8 type.
template <class Element, class Tensor>
TW_DEVICE void store_quantised(const float (&values)[kChunkSize], const Tensor& tensor,
                               std::int64_t offset, int count) {
  if (tensor.dtype == DType::kFloat8E4M3) {
    Chunk<Float8E4M3>::from(values).store(tensor, offset, count);
  } else if (tensor.dtype == DType::kFloat8E5M2) {
    Chunk<Float8E5M2>::from(values).store(tensor, offset, count);
  } else {
    Chunk<Element>::from(values).store(tensor, offset, count);
  }
}

/// As Chunk::load, from a tensor of fp16, bf16 or fp32.
template <class Tensor>
TW_DEVICE void load_floats(float (&values)[kChunkSize], const Tensor& tensor, std::int64_t offset,
                           int count) {
  if (tensor.dtype == DType::kFloat16) {
    Chunk<Half>::load(tensor, offset, count).to(values);
  } else if (tensor.dtype == DType::kBFloat16) {
    Chunk<BFloat16>::load(tensor, offset, count).to(values);
  } else {
    Chunk<float>::load(tensor, offset, count).to(values);
  }
}

/// As Chunk::store, to a tensor of fp16, bf16, fp32 or fp8.
template <class Tensor>
TW_DEVICE void store_floats(const float (&values)[kChunkSize], const Tensor& tensor,
                            std::int64_t offset, int count) {
  if (tensor.dtype == DType::kFloat16) {
    Chunk<Half>::from(values).store(tensor, offset, count);
  } else if (tensor.dtype == DType::kBFloat16) {
    Chunk<BFloat16>::from(values).store(tensor, offset, count);
  } else {
    store_quantised<float>(values, tensor, offset, count);
  }
}

}  // namespace tilewright::cuda
