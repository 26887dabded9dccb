// The definition of the indexer's choice, one query at a time.
#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "core/matrix_elements.h"
#include "ops/index_top_k/op.h"
#include "ops/route/scores.h"
#include "ops/sparse_cache/host_key.h"

namespace tilewright::reference {
namespace {

double score(const IndexProblem& p, int query, const std::vector<double>& key) {
  double total = 0;
  for (int head = 0; head < p.heads; ++head) {
    double dot = 0;
    for (int d = 0; d < p.cache.dim; ++d) {
      dot += host::load(p.q, p.q.offset(0, head, query, d)) * key[d];
    }
    total += load(p.weights, 0, query, head) * (dot < 0 ? 0 : dot);
  }
  return total;
}

/// In ascending order. Scores are compared in fp32.
std::vector<int> best_keys(const IndexProblem& p, int query, int request) {
  std::vector<routing::Key> ranks(p.keys_of(query));
  for (int key = 0; key < std::ssize(ranks); ++key) {
    const double exact = score(p, query, load_key(p.cache, p.place_of(request, key)));
    ranks[key] = routing::key_of(static_cast<float>(exact));
  }
  std::vector<int> keys(ranks.size());
  std::iota(keys.begin(), keys.end(), 0);
  std::ranges::stable_sort(keys, std::greater{}, [&](int key) { return ranks[key]; });
  keys.resize(std::min(p.keys_of(query), p.top_k));
  std::ranges::sort(keys);
  return keys;
}

}  // namespace

void run(const IndexProblem& problem) {
  for (int query = 0; query < problem.queries; ++query) {
    const int request = request_of(problem, query);
    std::vector<int> keys = request < 0 ? std::vector<int>() : best_keys(problem, query, request);
    keys.resize(problem.top_k, -1);
    for (int rank = 0; rank < problem.top_k; ++rank) problem.position(query, rank) = keys[rank];
  }
}

}  // namespace tilewright::reference
