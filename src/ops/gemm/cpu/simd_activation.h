// The activations of the CPU epilogue. They keep NaN, as PyTorch's do.
#pragma once

#include <numbers>

#include "cpu/simd/vector.h"
#include "ops/gemm/cpu/loops.h"

namespace tilewright::cpu {

[[gnu::always_inline]] static inline Vector sigmoid(Vector x) {
  const Vector small = vector_exp(-larger(x, -x));
  return select(x < 0.0F, small, 1.0F) / (1.0F + small);
}

/// The normal distribution function, to within 1e-7: Abramowitz and Stegun's formula 7.1.26.
[[gnu::always_inline]] static inline Vector cumulative_probability(Vector x) {
  const Vector z = larger(x, -x) * (std::numbers::sqrt2_v<float> / 2);
  const Vector t = 1.0F / (1.0F + (0.3275911F * z));
  Vector fit = (1.061405429F * t) - 1.453152027F;
  fit = (fit * t) + 1.421413741F;
  fit = (fit * t) - 0.284496736F;
  fit = (fit * t) + 0.254829592F;
  const Vector tail = 0.5F * fit * t * vector_exp(-z * z);
  return select(x < 0.0F, tail, 1.0F - tail);
}

static void activate(Activation activation, float silu_alpha, float* values, int count) {
  constexpr float kTwiceRoot = 1.5957691216F;  // 2 sqrt(2 / pi)
  for (int i = 0; i < count; i += kLanes) {
    const Vector x = load(values + i);
    switch (activation) {
      case Activation::kNone:
        return;
      case Activation::kRelu:
        store(larger(x, 0.0F), values + i);
        break;
      case Activation::kGelu:
        store(x * cumulative_probability(x), values + i);
        break;
      case Activation::kGeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2 z).
        store(x * sigmoid(kTwiceRoot * x * (1.0F + (0.044715F * x * x))), values + i);
        break;
      case Activation::kSilu:
        store(x * sigmoid(silu_alpha * x), values + i);
        break;
    }
  }
}

}  // namespace tilewright::cpu
