// A validated routing of tokens to experts, as plain data for every back end.
#pragma once

#include "core/strided.h"
#include "tilewright/route.h"

namespace tilewright {

/// A token's keys, logits and choices then fit in a CTA's shared memory.
inline constexpr int kMaxRoutedExperts = 2048;

struct RouteProblem {
  int tokens = 0, experts = 0, top_k = 0;
  int groups = 1, top_groups = 1, group_size = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;
  float scale = 1.0F;

  Matrix logits, ids, weights;
  Matrix bias;  ///< By column. Null if there is none.
};

}  // namespace tilewright
