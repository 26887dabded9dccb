// The softmax as the fp64 definitions state it.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace tilewright::reference {

/// The logit of a key that a query does not see.
inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// Softmax weights, and the log of the sum that they were divided by.
struct Softmax {
  explicit Softmax(const std::vector<double>& logits) : weights(logits.size()) {
    if (std::ranges::all_of(logits, [](double logit) { return logit == kHidden; })) return;
    const double largest = std::ranges::max(logits);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - largest);
    std::ranges::transform(logits, weights.begin(),
                           [&](double logit) { return std::exp(logit - largest) / sum; });
    lse = largest + std::log(sum);
  }

  std::vector<double> weights;
  double lse = kHidden;
};

}  // namespace tilewright::reference
