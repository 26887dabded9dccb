// A tree mask covers only a request's last q_len keys, so few of a thread's scores meet it. Loops
// over just those need a handful of registers, where a row of loads in flight would need dozens.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/problem.h"

namespace tilewright::cuda {

/// Whether the tree mask, if there is one, covers any of the keys before `end_key`.
TW_DEVICE bool meets_tree_mask(const AttentionProblem& problem, const Request& request,
                               int end_key) {
  return problem.tree_mask.data != nullptr && request.tree_column(end_key) > 0;
}

/// Applies any tree mask to one of the thread's rows. A bool one only sets scores to -inf. A float
/// one is added, so it follows shape_logits(). `query` counts within the request, and must exist.
template <int Keys>
TW_DEVICE void apply_tree_mask(Accumulator<Keys>& scores, int half, const AttentionProblem& problem,
                               const Request& request, int query, int first_key) {
  if (!meets_tree_mask(problem, request, first_key + Keys)) return;
  const Strided& mask = problem.tree_mask;
  const int first_column = request.tree_column(first_key);
  const int begin = __popc(values_left_of(lane_index(), -first_column));
  const int end = __popc(values_left_of(lane_index(), min(request.q_len - first_column, Keys)));
  const auto offset_of = [&](int i) {
    return mask.offset(0, 0, request.q_start + query,
                       first_column + fragment_column(lane_index(), i));
  };

  if (mask.dtype == DType::kBool) {
    std::uint32_t hidden = 0;
#pragma unroll 4
    for (int i = begin; i < end; ++i) {
      if (__ldg(static_cast<const std::uint8_t*>(mask.data) + offset_of(i)) == 0) hidden |= 1U << i;
    }
    TW_UNROLL for (int i = 0; i < Keys / 4; ++i) {
      if ((hidden & (1U << i)) != 0) scores.at(half, i) = -INFINITY;
    }
    return;
  }
  TW_NO_UNROLL for (int i = begin; i < end; ++i) {
    const float bias = load_float(mask, offset_of(i));
    const std::uint32_t chosen = 1U << i;  // Registers cannot be indexed.
    TW_UNROLL for (int j = 0; j < Keys / 4; ++j) {
      if ((chosen & (1U << j)) != 0) scores.at(half, j) += bias;
    }
  }
}

}  // namespace tilewright::cuda
