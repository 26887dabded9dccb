// Routing's arithmetic in fp32, which the CPU and GPU kernels share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/host_device.h"
#include "ops/route/problem.h"

namespace tilewright::routing {

/// A float as an integer in the same order. NaN is the greatest, as in torch.topk, so that it is
/// chosen and shows in the weights.
using Key = std::uint32_t;

/// Below every float's key: an expert or a group that no longer competes.
inline constexpr Key kOut = 0;
inline constexpr Key kSignBit = 0x80000000U;

TW_HOST_DEVICE Key key_of(float value) {
  if (std::isnan(value)) return ~kOut;
  value += 0.0F;  // -0 ties with 0.
  Key bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

TW_HOST_DEVICE float value_of(Key key) {
  const Key bits = (key & kSignBit) != 0 ? key & ~kSignBit : ~key;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

TW_HOST_DEVICE float softplus(float x) { return max(x, 0.0F) + log1pf(expf(-fabsf(x))); }

/// The scores of one token.
struct Scores {
  Scoring scoring;
  float peak = 0, sum = 1;  ///< For softmax: the largest logit, and the sum of exp(logit - peak).

  [[nodiscard]] TW_HOST_DEVICE float of(float logit) const {
    if (scoring == Scoring::kSoftmax) return expf(logit - peak) / sum;
    return scoring == Scoring::kSigmoid ? 1 / (1 + expf(-logit)) : sqrtf(softplus(logit));
  }

  /// Renormalised weights are a softmax of these, which holds even where the scores underflow.
  [[nodiscard]] TW_HOST_DEVICE float log_of(float logit) const {
    if (scoring == Scoring::kSoftmax) return std::isnan(sum) ? sum : logit;
    if (scoring == Scoring::kSigmoid) return -softplus(-logit);
    constexpr float kAsExp = -20;  // Below it, softplus(x) is exp(x) to the last bit.
    return (logit < kAsExp ? logit : logf(softplus(logit))) / 2;
  }

  /// Scores rise with logits, so with no bias the logits decide, and rounding makes no false tie.
  [[nodiscard]] TW_HOST_DEVICE Key key(float logit, bool biased, float bias) const {
    return key_of(biased ? of(logit) + bias : logit);
  }
};

/// Each group starts at another member, so that GPU lanes which rate them read different banks.
TW_HOST_DEVICE Key rate_group(const RouteProblem& problem, const Key* keys, int group) {
  const int size = problem.group_size;
  Key best = kOut;
  Key second = kOut;
  for (int i = 0, member = group < size ? group : 0; i < size; ++i) {
    const Key key = keys[(group * size) + member];
    second = max(second, min(best, key));
    best = max(best, key);
    member = member + 1 < size ? member + 1 : 0;
  }
  if (problem.bias.data == nullptr || size == 1) return best;
  return key_of(value_of(best) + value_of(second));
}

}  // namespace tilewright::routing
