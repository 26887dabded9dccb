// Expert routing. docs/api.md states the rules that all calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// How logits become scores.
enum class Scoring : std::uint8_t {
  kSoftmax,  ///< Over all experts.
  kSigmoid,
  kSqrtSoftplus
};

/// Picks each token's best `top_k` experts, best first. A tie goes to the lower id.
struct RouteArguments {
  TensorView logits;  ///< [T,E], in fp16, bf16 or fp32.
  std::int64_t top_k = 0;
  TensorView ids;      ///< [T,top_k], in int32.
  TensorView weights;  ///< [T,top_k], in fp32: the chosen scores, times `scale`.
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;         ///< Divides the chosen scores by their sum.
  std::optional<TensorView> bias;  ///< [E]. It is added to the scores only for choosing.
  /// Experts are in `groups` equal runs, of which only the best `top_groups` compete. A run is
  /// rated by the sum of its two best biased scores, or with no bias by its best score.
  std::optional<std::int64_t> groups, top_groups;
  double scale = 1.0;
};

TILEWRIGHT_API void route(const RouteArguments& arguments, const Context& context = {});

}  // namespace tilewright
