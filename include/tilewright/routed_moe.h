// An expert layer with all that surrounds it. docs/api.md states the rules that all calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/gemm.h"
#include "tilewright/packed_weights.h"
#include "tilewright/route.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out = residual + moe(rms_norm(x), route(logits)). The fields mean what they do in those calls.
struct RoutedMoeArguments {
  TensorView x;          ///< [T,H]
  TensorView logits;     ///< [T,E]
  TensorView w_gate_up;  ///< [E,2I,H], gate rows first.
  TensorView w_down;     ///< [E,H,I]
  std::int64_t top_k = 0;
  TensorView out;  ///< [T,H]

  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;
  std::optional<TensorView> routing_bias;  ///< [E]
  std::optional<std::int64_t> groups, top_groups;
  double routing_scale = 1.0;

  std::optional<TensorView> norm_weight;  ///< [H]. Without it there is no norm.
  double norm_eps = 1e-6;
  double norm_offset = 0.0;  ///< Added to norm_weight.

  /// [T,H], added in fp32 before the output is rounded. It is only read, and may be x or out.
  std::optional<TensorView> residual;

  std::optional<TensorView> gate_up_bias;  ///< [E,2I]
  std::optional<TensorView> down_bias;     ///< [E,H]
  std::optional<TensorView> gate_up_scale, down_scale;
  MoeOptions options;
  std::optional<PackedWeights> packed_gate_up, packed_down;
};

TILEWRIGHT_API void routed_moe(const RoutedMoeArguments& arguments, const Context& context = {});

}  // namespace tilewright
