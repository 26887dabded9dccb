// The definition of top-k routing. Scores are long doubles, whose range outlasts any real logit.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/matrix_elements.h"
#include "ops/route/op.h"

namespace tilewright::reference {
namespace {

using Reals = std::vector<long double>;

Reals scores_of(Reals logits, Scoring scoring) {
  const long double peak = std::ranges::max(logits);
  long double sum = 0;
  for (const long double logit : logits) sum += std::exp(logit - peak);
  for (long double& x : logits) {
    if (scoring == Scoring::kSoftmax) {
      x = std::exp(x - peak) / sum;
    } else if (scoring == Scoring::kSigmoid) {
      x = 1 / (1 + std::exp(-x));
    } else {
      x = std::sqrt(std::max(x, 0.0L) + std::log1p(std::exp(-std::abs(x))));
    }
  }
  return logits;
}

/// Indices from the best value on. NaN is the best, and a tie goes to the lower index.
std::vector<int> ranking(const Reals& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) {
    return std::isnan(values[a]) ? !std::isnan(values[b]) : values[a] > values[b];
  });
  return order;
}

/// Whether each group is among the best.
std::vector<bool> kept_groups(const RouteProblem& p, const Reals& merits) {
  Reals ratings;
  for (auto first = merits.begin(); first != merits.end(); first += p.group_size) {
    const std::vector<int> order = ranking({first, first + p.group_size});
    const bool by_two = p.bias.data != nullptr && p.group_size > 1;
    ratings.push_back(first[order[0]] + (by_two ? first[order[1]] : 0));
  }
  const std::vector<int> order = ranking(ratings);
  std::vector<bool> kept(p.groups);
  for (int place = 0; place < p.top_groups; ++place) kept[order[place]] = true;
  return kept;
}

void route_token(const RouteProblem& p, int token) {
  Reals merits(p.experts);
  for (int id = 0; id < p.experts; ++id) merits[id] = load(p.logits, 0, token, id);
  const Reals scores = scores_of(merits, p.scoring);
  if (p.bias.data != nullptr) {  // Otherwise the logits are in the order of the scores.
    for (int id = 0; id < p.experts; ++id) merits[id] = scores[id] + load(p.bias, 0, 0, id);
  }

  const std::vector<bool> kept = kept_groups(p, merits);
  std::vector<int> ids = ranking(merits);
  std::erase_if(ids, [&](int id) { return !kept[id / p.group_size]; });
  ids.resize(p.top_k);

  long double sum = 0;
  for (const int id : ids) sum += scores[id];
  for (int place = 0; place < p.top_k; ++place) {
    const long double weight = scores[ids[place]] / (p.renormalize ? sum : 1) * p.scale;
    store(p.ids, 0, token, place, ids[place]);
    store(p.weights, 0, token, place, static_cast<double>(weight));
  }
}

}  // namespace

void run(const RouteProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) route_token(problem, token);
}

}  // namespace tilewright::reference
