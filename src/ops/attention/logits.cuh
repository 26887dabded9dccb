// What happens to a KV block's scores between Q K and the softmax: causal and sliding-window
// masking, and the rarer options that shape logits (softcap, ALiBi, a mask tensor).
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/problem.h"

namespace tilewright::cuda {

/// Sets to -inf the scores of one of the thread's rows that lie outside `visible`.
template <int Keys>
TW_DEVICE void hide_outside(Accumulator<Keys>& scores, int half, int first_key, Range visible) {
  // As a bit mask, both edges cost one select a score: ptxas unpacks seven predicates at a time.
  const std::uint32_t keep = values_left_of(lane_index(), visible.end - first_key) &
                             ~values_left_of(lane_index(), visible.begin - first_key);
  TW_UNROLL for (int i = 0; i < Keys / 4; ++i) {
    if ((keep & (1U << i)) == 0) scores.at(half, i) = -INFINITY;
  }
}

/// One of a thread's two rows. For a row that pads a tile, name any row that exists.
struct QueryRow {
  int request, head, query;
  int position;
};

namespace detail {

/// Folds a row of the mask into the logits with combine(logit, value). Of each stored value, it
/// loads the most significant bytes that fill a `Loaded`.
template <class Stored, class Loaded = Stored, int Keys, class Combine>
TW_DEVICE void apply_mask_row(Accumulator<Keys>& logits, int half, const AttentionProblem& problem,
                              const QueryRow& row, int first_key, Combine combine) {
  const Strided& mask = problem.mask;
  const int key = first_key + fragment_column(lane_index(), 0);
  const Stored* pair =
      static_cast<const Stored*>(mask.data) + mask.offset(row.request, row.head, row.query, key);
  const std::uint32_t exists = values_left_of(lane_index(), problem.kv_rows - first_key);
  TW_UNROLL for (int i = 0; i < Keys / 4; ++i) {
    const auto* top = reinterpret_cast<const Loaded*>(pair + (i % 2 * mask.column) + 1) - 1;
    const Loaded loaded = (exists & (1U << i)) != 0 ? __ldg(top) : Loaded{};
    logits.at(half, i) = combine(logits.at(half, i), loaded);
    if (i % 2 == 1) pair += 8 * mask.column;
  }
}

}  // namespace detail

template <int Keys>
TW_DEVICE void apply_bool_mask(Accumulator<Keys>& logits, int half, const AttentionProblem& problem,
                               const QueryRow& row, int first_key) {
  detail::apply_mask_row<std::uint8_t>(
      logits, half, problem, row, first_key,
      [](float x, std::uint8_t keep) { return keep ? x : -INFINITY; });
}

/// The choice of type is made once for the row, so that its loads are all in flight together.
template <int Keys>
TW_DEVICE void apply_mask(Accumulator<Keys>& logits, int half, const AttentionProblem& problem,
                          const QueryRow& row, int first_key) {
  const DType dtype = problem.mask.dtype;
  if (dtype == DType::kBool) {
    apply_bool_mask(logits, half, problem, row, first_key);
  } else if (dtype == DType::kFloat32) {
    detail::apply_mask_row<float>(logits, half, problem, row, first_key,
                                  [](float x, float bias) { return x + bias; });
  } else if (dtype == DType::kFloat64) {
    // A row of whole doubles would spill registers, and 21 bits are ample for 16-bit results.
    // Rounding towards zero keeps a finite value finite.
    detail::apply_mask_row<double, int>(
        logits, half, problem, row, first_key,
        [](float x, int high) { return x + __double2float_rz(__hiloint2double(high, 0)); });
  } else {
    detail::apply_mask_row<std::uint16_t>(
        logits, half, problem, row, first_key, [dtype](float x, std::uint16_t bits) {
          return x + (dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                               : __bfloat162float(__ushort_as_bfloat16(bits)));
        });
  }
}

/// Turns one row's scores into logits. They stay in base e, where a mask's lowest finite value
/// is still finite, so the softmax's scale is log2(e). Call hide_outside() afterwards.
template <int Keys>
TW_DEVICE void shape_logits(Accumulator<Keys>& scores, int half, const AttentionProblem& problem,
                            const QueryRow& row, int first_key, float scale, bool reads_mask) {
  if (problem.softcap != 0.0F) {
    // The quarters keep the reciprocal of the largest float from being flushed to zero.
    const float quotient = scale * 0.25F * ptx::reciprocal(0.25F * problem.softcap);
    const float inner = ptx::clamp_keeping_nan(quotient, FLT_MAX);
    TW_UNROLL for (int i = 0; i < Keys / 4; ++i) {
      scores.at(half, i) = problem.softcap * ptx::tanh(scores.at(half, i) * inner);
    }
  } else {
    TW_UNROLL for (int i = 0; i < Keys / 4; ++i) scores.at(half, i) *= scale;
  }
  if (problem.alibi_slopes.data != nullptr) {
    const Strided& slopes = problem.alibi_slopes;
    const float slope = load_float(slopes, slopes.offset(row.request, row.head));
    const auto distance =
        static_cast<float>(row.position - first_key - fragment_column(lane_index(), 0));
    TW_UNROLL for (int i = 0; i < Keys / 4; ++i) {
      scores.at(half, i) -= slope * fabsf(distance - static_cast<float>(fragment_column(0, i)));
    }
  }
  if (reads_mask) apply_mask(scores, half, problem, row, first_key);
}

}  // namespace tilewright::cuda
