// Reads a scale of packed weights, whatever its type.
#pragma once

#include <cstdint>

#include "cuda/tile/float8.cuh"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::portable_gemm {

TW_DEVICE float scale_at(const Packing& packing, std::int64_t offset) {
  const Matrix scales{.data = const_cast<void*>(packing.scales), .dtype = packing.scale_dtype};
  if (size_of(scales.dtype) > 1) return load_float(scales, offset);
  const std::uint32_t bits = static_cast<const std::uint8_t*>(scales.data)[offset];
  if (scales.dtype == DType::kFloat8E8M0) return decode_scale(bits, 1);
  const std::uint32_t pair = scales.dtype == DType::kFloat8E4M3
                                 ? widen_pair<Half, /*IsE4M3=*/true>(bits, /*high=*/false)
                                 : widen_pair<Half, /*IsE4M3=*/false>(bits, /*high=*/false);
  return __low2float(reinterpret_cast<const __half2&>(pair));
}

}  // namespace tilewright::cuda::portable_gemm
