// An expert layer, and its two steps that are not GEMMs, as plain data for every back end.
// A `choice` is one of a token's top_k experts: token * top_k + k.
#pragma once

#include <cstdint>

#include "ops/gemm/problem.h"
#include "ops/route/problem.h"

namespace tilewright {

/// Up to here, a GPU counts anew for every choice, which costs less than a second launch.
inline constexpr int kFewChoices = 512;

/// Sorts the choices by expert, stably, and copies each one's token to its sorted row.
struct GatherProblem {
  int tokens = 0, top_k = 0, experts = 0, hidden = 0;
  Indices expert_ids;  ///< By (token, k).
  Matrix x;            ///< By (token, column).

  std::int32_t* offsets = nullptr;        ///< [experts]: receives where each expert's rows end.
  std::int32_t* row_of_choice = nullptr;  ///< Receives -1 where the id names no expert.
  Matrix rows;  ///< x's type, or e4m3. Each row is contiguous and starts at a multiple of 16 bytes.
  Matrix scales;  ///< For e4m3 rows: as a QuantizeProblem's, for scale blocks of 1 x `block`.

  Matrix weights;                ///< Any float type, by (token, k).
  float* row_weights = nullptr;  ///< If not null, it receives the weights in the rows' order.
  int block = kScaleBlock;

  /// Only on a GPU. If not null, it receives each row's token, and no token is copied to its rows:
  /// `rows` is then null, or has one e4m3 row for each token. Scales still go to the sorted rows.
  /// The fused kernel keeps them by token.
  std::int32_t* token_of_row = nullptr;
};

inline Features features_of(const GatherProblem& p) {
  return p.block != kScaleBlock ? kSmallScaleBlocks : 0;
}

/// out[token] = the sum of weight * rows[row_of_choice], in fp32 and in the order of k, and then
/// the residual. A choice with no row adds nothing, whatever its weight. The rows are used up.
struct CombineProblem {
  int tokens = 0, top_k = 0, hidden = 0;
  const std::int32_t* row_of_choice = nullptr;
  Matrix weights;   ///< Any float type, by (token, k). Null if the rows are weighted already.
  Matrix rows;      ///< out's type. Each row is contiguous and starts at a multiple of 16 bytes.
  Matrix out;       ///< fp16, bf16 or fp32, by (token, column).
  Matrix residual;  ///< Likewise. Null if there is none. It may be exactly out.
};

/// A validated layer, with all that the caller gave. What passes between its steps has no memory
/// yet: of a GEMM's `a`, only the type is known.
struct MoeProblem {
  GatherProblem gather;
  GemmProblem up, down;
  CombineProblem combine;
};

/// A layer that normalises and routes its own tokens. The choices and their weights have no memory
/// yet, in `route` or in `layer`, and `layer.gather.x` is x before the norm.
/// For `moe`, `route` has no logits, and `layer` has the caller's choices.
struct RoutedMoeProblem {
  RouteProblem route;
  RowNorm norm;
  MoeProblem layer;
  int gpu = 0;  ///< The index of the device, whose tuning the GEMMs follow.
};

inline Features features_of(const RoutedMoeProblem& p) {
  return features_of(p.layer.up) | features_of(p.layer.down);
}

}  // namespace tilewright
