// The 16-bit types that tensor cores take, and loads of small tensors of any float type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/host_device.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;

/// Stands for e4m3 operands. In tiles and fragments, two of them take the place of a 16-bit value.
struct E4M3Pair {};

template <class Element>
inline constexpr bool kIsHalf = std::is_same_v<Element, Half>;

/// Rounds two neighbouring values to nearest, into one register.
template <class Element>
TW_DEVICE std::uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<Element>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

/// A finite value stays finite, so that the lowest double is still a very low logit.
TW_DEVICE float narrow(double value) {
  const auto rounded = static_cast<float>(value);
  return isfinite(value) ? fminf(fmaxf(rounded, -FLT_MAX), FLT_MAX) : rounded;
}

/// One value of a tensor whose float type is known only at run time.
template <class Tensor>
TW_DEVICE float load_float(const Tensor& tensor, std::int64_t offset) {
  switch (tensor.dtype) {
    case DType::kFloat16:
      return __half2float(static_cast<const Half*>(tensor.data)[offset]);
    case DType::kBFloat16:
      return __bfloat162float(static_cast<const BFloat16*>(tensor.data)[offset]);
    case DType::kFloat64:
      return narrow(static_cast<const double*>(tensor.data)[offset]);
    default:
      return static_cast<const float*>(tensor.data)[offset];
  }
}

}  // namespace tilewright::cuda
