// Top-k routing of one token by one warp. Each lane holds a run of the experts in registers, as
// integer keys. So a choice is one warp reduction for the greatest key, and one vote for the lowest
// lane that has it.
#pragma once

#include <cmath>

#include "core/divisor.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/route/scores.h"

namespace tilewright::routing {

/// Shared memory for one token.
struct Choices {
  int* ids;        ///< [top_k]: receives the experts, best first.
  float* weights;  ///< [top_k]
  Key* keys;       ///< [experts + groups] to work in, if only the best groups compete.
};

/// For at most 32 x PerLane experts.
template <int PerLane>
class WarpRouter {
 public:
  /// For a whole warp. The results are ready for all its lanes on return.
  static TW_DEVICE void route(const RouteProblem& p, const Divisor& group_size, int token,
                              const Choices& choices) {
    float logits[PerLane];
    Key keys[PerLane];
    load(logits, p.logits, token, p.experts);
    // Scores rise with logits, and a renormalised softmax needs only the chosen ones.
    const bool biased = p.bias.data != nullptr;
    Scores scores{.scoring = p.scoring};
    if (p.scoring == Scoring::kSoftmax && (biased || !p.renormalize)) {
      scores =
          softmax_over([&](auto visit) { for_own(p.experts, [&](int i) { visit(logits[i]); }); });
    }
    if (biased) {
      float bias[PerLane];
      load(bias, p.bias, 0, p.experts);
      TW_UNROLL for (int i = 0; i < PerLane; ++i) keys[i] = key_of(scores.of(logits[i]) + bias[i]);
    } else {
      TW_UNROLL for (int i = 0; i < PerLane; ++i) keys[i] = key_of(logits[i]);
    }
    TW_UNROLL for (int i = 0; i < PerLane; ++i) keys[i] = first() + i < p.experts ? keys[i] : kOut;
    if (p.top_groups < p.groups) keep_best_groups(p, group_size, keys, choices.keys);

    take_best(keys, p.top_k, [&](int place, int own) {
      float logit = logits[0];
      TW_UNROLL for (int i = 1; i < PerLane; ++i) logit = i == own ? logits[i] : logit;
      choices.ids[place] = first() + own;
      choices.weights[place] = logit;
    });
    weigh(p, scores, choices.weights);
  }

 private:
  static TW_DEVICE int first() { return cuda::lane_index() * PerLane; }

  template <class Visit>
  static TW_DEVICE void for_own(int count, Visit visit) {
    TW_UNROLL for (int i = 0; i < PerLane; ++i) {
      if (first() + i < count) visit(i);
    }
  }

  /// The type is chosen once, so that all the loads are in flight together.
  static TW_DEVICE void load(float (&values)[PerLane], const Matrix& matrix, int row, int count) {
    const auto load_as = [&]<class Stored>(const Stored* data) {
      data += matrix.offset(0, row, 0);
      TW_UNROLL for (int i = 0; i < PerLane; ++i) {
        values[i] = static_cast<float>(data[min(first() + i, count - 1) * matrix.column]);
      }
    };
    if (matrix.dtype == DType::kBFloat16) {
      load_as(static_cast<const cuda::BFloat16*>(matrix.data));
    } else if (matrix.dtype == DType::kFloat16) {
      load_as(static_cast<const cuda::Half*>(matrix.data));
    } else {
      load_as(static_cast<const float*>(matrix.data));
    }
  }

  /// for_each(visit) calls visit(logit) on the lane's share of the logits.
  template <class ForEach>
  static TW_DEVICE Scores softmax_over(ForEach for_each) {
    float peak = -INFINITY;
    for_each([&](float logit) { peak = fmaxf(peak, logit); });
    peak = value_of(__reduce_max_sync(cuda::kAllLanes, key_of(peak)));
    float sum = 0;
    for_each([&](float logit) { sum += expf(logit - peak); });
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
    }
    return {.scoring = Scoring::kSoftmax, .peak = peak, .sum = sum};
  }

  /// Takes the best `wanted` keys out, and calls take(place, i) in the lane that held each.
  template <class Take>
  static TW_DEVICE void take_best(Key (&keys)[PerLane], int wanted, Take take) {
    TW_NO_UNROLL for (int place = 0; place < wanted; ++place) {
      Key best = keys[0];
      TW_UNROLL for (int i = 1; i < PerLane; ++i) best = max(best, keys[i]);
      int own = PerLane - 1;
      TW_UNROLL for (int i = PerLane - 2; i >= 0; --i) own = keys[i] == best ? i : own;
      const unsigned holders =
          __ballot_sync(cuda::kAllLanes, best == __reduce_max_sync(cuda::kAllLanes, best));
      const bool wins = (holders & -holders) == 1U << cuda::lane_index();
      TW_UNROLL for (int i = 0; i < PerLane; ++i) keys[i] = wins && i == own ? kOut : keys[i];
      if (wins) take(place, own);
    }
    __syncwarp();
  }

  static TW_DEVICE void keep_best_groups(const RouteProblem& p, const Divisor& group_size,
                                         Key (&keys)[PerLane], Key* shared) {
    Key* ratings = shared + p.experts;
    for_own(p.experts, [&](int i) { shared[first() + i] = keys[i]; });
    __syncwarp();
    TW_NO_UNROLL for (int group = cuda::lane_index(); group < p.groups; group += 32) {
      ratings[group] = rate_group(p, shared, group);
    }
    __syncwarp();
    Key own[PerLane] = {};
    for_own(p.groups, [&](int i) { own[i] = ratings[first() + i]; });
    take_best(own, p.top_groups, [&](int /*place*/, int i) { ratings[first() + i] = kOut; });
    for_own(p.experts, [&](int i) {
      if (ratings[(first() + i) / group_size] != kOut) keys[i] = kOut;
    });
  }

  /// Turns the chosen logits into weights.
  static TW_DEVICE void weigh(const RouteProblem& p, Scores scores, float* chosen) {
    const auto for_chosen = [&](auto visit) {
      TW_NO_UNROLL for (int i = cuda::lane_index(); i < p.top_k; i += 32) visit(chosen[i]);
    };
    if (p.renormalize) {
      for_chosen([&](float& logit) { logit = scores.log_of(logit); });
      scores = softmax_over(for_chosen);
    }
    for_chosen([&](float& logit) { logit = scores.of(logit) * p.scale; });
    __syncwarp();
  }
};

}  // namespace tilewright::routing
