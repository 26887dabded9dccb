// Top-k routing on the CPU, a token at a time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/route/op.h"
#include "ops/route/scores.h"

namespace tilewright::cpu {
namespace {

using routing::Key;

template <class Value>
using ByExpert = std::array<Value, kMaxRoutedExperts>;

/// Takes the first of the greatest keys out of the competition, and returns its index.
int take_best(std::span<Key> keys) {
  Key best = routing::kOut;
  for (const Key key : keys) best = max(best, key);
  const auto first = std::ranges::find(keys, best);
  *first = routing::kOut;
  return static_cast<int>(first - keys.begin());
}

void keep_best_groups(const RouteProblem& problem, std::span<Key> keys) {
  ByExpert<Key> storage;
  const auto ratings = std::span(storage).first(problem.groups);
  for (int group = 0; group < problem.groups; ++group) {
    ratings[group] = routing::rate_group(problem, keys.data(), group);
  }
  for (int place = 0; place < problem.top_groups; ++place) take_best(ratings);
  for (int id = 0; id < problem.experts; ++id) {
    if (ratings[id / problem.group_size] != routing::kOut) keys[id] = routing::kOut;
  }
}

routing::Scores scores_of(Scoring scoring, std::span<const float> logits) {
  if (scoring != Scoring::kSoftmax) return {.scoring = scoring};
  const float peak = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - peak);
  return {.scoring = scoring, .peak = peak, .sum = static_cast<float>(sum)};
}

void route_token(const RouteProblem& problem, const Kernels& kernels, const ByExpert<float>& bias,
                 int token) {
  ByExpert<float> logits;
  kernels.read(row_of(problem.logits, problem.logits.offset(0, token, 0), problem.experts),
               logits.data());
  const auto scores = scores_of(problem.scoring, std::span(logits).first(problem.experts));

  ByExpert<Key> storage;
  const auto keys = std::span(storage).first(problem.experts);
  for (int id = 0; id < problem.experts; ++id) {
    keys[id] = scores.key(logits[id], problem.bias.data != nullptr, bias[id]);
  }
  if (problem.top_groups < problem.groups) keep_best_groups(problem, keys);

  ByExpert<float> weights;
  for (int place = 0; place < problem.top_k; ++place) {
    const int id = take_best(keys);
    static_cast<std::int32_t*>(problem.ids.data)[problem.ids.offset(0, token, place)] = id;
    weights[place] = problem.renormalize ? scores.log_of(logits[id]) : scores.of(logits[id]);
  }
  const auto chosen = std::span(weights).first(problem.top_k);
  if (problem.renormalize) {
    const auto shares = scores_of(Scoring::kSoftmax, chosen);
    for (float& weight : chosen) weight = shares.of(weight);
  }
  scale_by(problem.scale, weights.data(), problem.top_k);
  kernels.write(weights.data(),
                row_of(problem.weights, problem.weights.offset(0, token, 0), problem.top_k));
}

double steps(const RouteProblem& problem) {
  return (20.0 + problem.top_k) * problem.tokens * problem.experts;
}

void compute(const RouteProblem& problem, const Kernels& kernels, int threads) {
  ByExpert<float> bias{};
  if (problem.bias.data != nullptr) {
    kernels.read(row_of(problem.bias, 0, problem.experts), bias.data());
  }
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels, bias)
  for (int token = 0; token < problem.tokens; ++token) route_token(problem, kernels, bias, token);
}

}  // namespace

void add_operators(OperatorList<RouteProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
