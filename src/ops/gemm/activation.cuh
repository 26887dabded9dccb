// The activations and gates of every GPU epilogue. They keep NaN, as PyTorch's do.
#pragma once

#include <cfloat>
#include <numbers>

#include "cuda/ptx/math.cuh"
#include "cuda/tile/element.cuh"
#include "ops/gemm/problem.h"

namespace tilewright::cuda {

/// x * sigmoid(z)
TW_DEVICE float times_sigmoid(float x, float z) {
  return x * ptx::reciprocal(1.0F + ptx::exp2(-ptx::kLog2E * z));
}

/// The choice is made once for all the values, so that their chains of instructions interleave.
template <int Count>
TW_DEVICE void activate(const GemmProblem& problem, float (&values)[Count]) {
  const auto apply = [&](auto function) {
    TW_UNROLL for (int i = 0; i < Count; ++i) values[i] = function(values[i]);
  };
  switch (problem.activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return apply([](float x) { return x < 0.0F ? 0.0F : x; });
    case Activation::kGelu:
      return apply(
          [](float x) { return 0.5F * x * (1.0F + erff(x * (std::numbers::sqrt2_v<float> / 2))); });
    case Activation::kGeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2 z).
      return apply([](float x) {
        constexpr float kTwiceRoot = 1.5957691216F;  // 2 sqrt(2 / pi)
        return times_sigmoid(x, kTwiceRoot * x * (1.0F + (0.044715F * x * x)));
      });
    case Activation::kSilu:
      return apply([&](float x) { return times_sigmoid(x, problem.gate.silu_alpha * x); });
  }
}

/// Rounds to bf16, if the gate asks for that. A bf16 in the high half of a register, over zeros, is
/// the fp32 of the same value.
template <int Count>
TW_DEVICE void round_step(const Gate& gate, float (&values)[Count]) {
  if (!gate.bfloat16_steps) return;
  TW_UNROLL for (float& value : values) value = __uint_as_float(pack<BFloat16>(0.0F, value));
}

/// Leaves the result in `gates`.
template <int Count>
TW_DEVICE void apply_gate(const GemmProblem& problem, float (&gates)[Count], float (&ups)[Count]) {
  const float limit = problem.gate.limit;
  round_step(problem.gate, gates);
  round_step(problem.gate, ups);
  if (limit <= FLT_MAX) {
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      gates[i] = gates[i] > limit ? limit : gates[i];
      ups[i] = fabsf(ups[i]) > limit ? copysignf(limit, ups[i]) : ups[i];
    }
  }
  activate(problem, gates);
  round_step(problem.gate, gates);
  TW_UNROLL for (int i = 0; i < Count; ++i) gates[i] *= ups[i] + problem.gate.up_offset;
}

}  // namespace tilewright::cuda
