// Stores a few neighbouring values of a row whose type is known only at run time. `count` says how
// many lie before the row's end.
#pragma once

#include "cuda/tile/element.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

inline constexpr int kRun = 4;

template <class Bits>
TW_DEVICE void store_bits(const Matrix& to, std::int64_t offset, int count, bool aligned,
                          const Bits (&bits)[kRun]) {
  struct alignas(sizeof(bits)) Run {
    Bits bits[kRun];
  };
  Bits* first = static_cast<Bits*>(to.data) + offset;
  if (aligned && count >= kRun) {
    *reinterpret_cast<Run*>(first) = {{bits[0], bits[1], bits[2], bits[3]}};
  } else {
    TW_UNROLL for (int i = 0; i < kRun; ++i) {
      if (i < count) first[i * to.column] = bits[i];
    }
  }
}

TW_DEVICE void store_run(const Matrix& to, std::int64_t offset, int count, bool aligned,
                         const float (&values)[kRun]) {
  const auto store = [&](const auto& bits) { store_bits(to, offset, count, aligned, bits); };
  if (to.dtype == DType::kFloat32) {
    store(values);
  } else if (size_of(to.dtype) == 2) {
    const auto pair = [&](int i) {
      return to.dtype == DType::kFloat16 ? pack<Half>(values[i], values[i + 1])
                                         : pack<BFloat16>(values[i], values[i + 1]);
    };
    const std::uint32_t pairs[2] = {pair(0), pair(2)};
    std::uint16_t bits[kRun];
    memcpy(bits, pairs, sizeof(bits));
    store(bits);
  } else {
    const std::uint16_t pairs[2] = {pack_float8(values[0], values[1], to.dtype),
                                    pack_float8(values[2], values[3], to.dtype)};
    std::uint8_t bits[kRun];
    memcpy(bits, pairs, sizeof(bits));
    store(bits);
  }
}

}  // namespace tilewright::cuda::hopper_gemm
