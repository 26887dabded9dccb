// The definition of sparse attention, one query at a time.
#include <cmath>
#include <cstddef>
#include <vector>

#include "core/floats.h"
#include "ops/attention/reference_softmax.h"
#include "ops/sparse_attention/op.h"
#include "ops/sparse_cache/host_key.h"

namespace tilewright::reference {
namespace {

using Keys = std::vector<std::vector<double>>;

void attend(const SparseAttentionProblem& p, int query, int head, const Keys& keys) {
  std::vector<double> q(p.dim);
  for (int d = 0; d < p.dim; ++d) q[d] = host::load(p.q, p.q.offset(0, head, query, d));

  std::vector<double> logits;
  double largest = kHidden;
  for (const std::vector<double>& key : keys) {
    double score = 0;
    for (int d = 0; d < p.dim; ++d) score += q[d] * key[d];
    logits.push_back(score * p.scale);
    if (std::isnan(logits.back()) || logits.back() > largest) largest = logits.back();
  }
  if (p.max_logits.data != nullptr) {
    host::store(p.max_logits, p.max_logits.offset(0, head, query), largest);
  }
  if (p.sinks.data != nullptr) logits.push_back(host::load(p.sinks, p.sinks.offset(0, head)));
  const Softmax softmax(logits);

  for (int d = 0; d < p.value_dim; ++d) {
    double sum = 0;
    for (std::size_t j = 0; j < keys.size(); ++j) sum += softmax.weights[j] * keys[j][d];
    host::store(p.out, p.out.offset(0, head, query, d), sum);
  }
  if (p.lse.data != nullptr) host::store(p.lse, p.lse.offset(0, head, query), softmax.lse);
}

}  // namespace

void run(const SparseAttentionProblem& problem) {
  for (int query = 0; query < problem.queries; ++query) {
    Keys keys;
    for_each_key(problem, query, [&](const KeyCache& cache, Place place) {
      keys.push_back(load_key(cache, place));
    });
    for (int head = 0; head < problem.heads; ++head) attend(problem, query, head, keys);
  }
}

}  // namespace tilewright::reference
