// Attention, the merge of two results, and writes to a cache.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <vector>

#include "core/floats.h"
#include "reference/reference.h"

namespace tilewright::reference {
namespace {

using host::load;
using host::store;

/// The logit of a key that a query does not see.
constexpr double kHidden = -std::numeric_limits<double>::infinity();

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

/// One head of one query.
struct Query {
  int batch, head, kv_head, index;
  Request request;
};

/// Where a key's row starts, in `p.k` or `p.v`.
std::int64_t key_offset(const AttentionProblem& p, const Strided& tensor, const Query& query,
                        int key) {
  if (p.layout == KvLayout::kPaged) {
    return tensor.offset(p.page(query.batch, key / p.page_size), query.kv_head, key % p.page_size);
  }
  return tensor.offset(query.batch, query.kv_head, query.request.kv_start + key);
}

double mask_bias(const AttentionProblem& p, const Query& query, int key) {
  if (p.mask.data == nullptr) return 0;
  const std::int64_t offset = p.mask.offset(query.batch, query.head, query.index, key);
  if (p.mask.dtype != DType::kBool) return load(p.mask, offset);
  return static_cast<const std::uint8_t*>(p.mask.data)[offset] != 0 ? 0 : kHidden;
}

double logit(const AttentionProblem& p, const Query& query, int key) {
  const int position = query.request.position(query.index);
  if (key < position - p.band.left || key > position + p.band.right) return kHidden;
  const double bias = mask_bias(p, query, key);
  if (bias == kHidden) return kHidden;

  const std::int64_t q_row =
      p.q.offset(query.batch, query.head, query.request.q_start + query.index);
  const std::int64_t k_row = key_offset(p, p.k, query, key);
  double x = 0;
  for (int d = 0; d < p.dim; ++d) {
    x += load(p.q, q_row + (d * p.q.column)) * load(p.k, k_row + (d * p.k.column));
  }
  x *=
      p.scale * p.q_scale.at(query.batch, query.kv_head) * p.k_scale.at(query.batch, query.kv_head);
  if (p.softcap != 0) x = p.softcap * std::tanh(x / p.softcap);
  if (p.alibi_slopes.data != nullptr) {
    x -= load(p.alibi_slopes, p.alibi_slopes.offset(query.batch, query.head)) *
         std::abs(position - key);
  }
  return x + bias;
}

void attend(const AttentionProblem& p, const Query& query) {
  const int keys = query.request.kv_len;
  std::vector<double> logits(keys);
  for (int key = 0; key < keys; ++key) logits[key] = logit(p, query, key);
  if (p.sinks.data != nullptr) logits.push_back(load(p.sinks, p.sinks.offset(0, query.head)));
  const Softmax softmax(logits);

  std::vector<double> sums(p.value_dim);
  for (int key = 0; key < keys; ++key) {
    if (logits[key] == kHidden) continue;  // Its value may be NaN, or on a page that is gone.
    const std::int64_t v_row = key_offset(p, p.v, query, key);
    for (int d = 0; d < p.value_dim; ++d) {
      sums[d] += softmax.weights[key] * load(p.v, v_row + (d * p.v.column));
    }
  }

  const int row = query.request.q_start + query.index;
  const double v_scale = p.v_scale.at(query.batch, query.kv_head);
  const double out_scale = p.out_scale.at(query.batch, query.kv_head);
  for (int d = 0; d < p.value_dim; ++d) {
    store(p.out, p.out.offset(query.batch, query.head, row, d), sums[d] * v_scale / out_scale);
  }
  if (p.lse.data != nullptr) store(p.lse, p.lse.offset(query.batch, query.head, row), softmax.lse);
}

void clear_padding(const AttentionProblem& p) {
  const Range used = p.used_rows();
  for (int row = 0; row < p.q_rows; ++row) {
    if (row >= used.begin && row < used.end) continue;
    for (int head = 0; head < p.heads; ++head) {
      for (int d = 0; d < p.value_dim; ++d) store(p.out, p.out.offset(0, head, row, d), 0);
      if (p.lse.data != nullptr) store(p.lse, p.lse.offset(0, head, row), kHidden);
    }
  }
}

void merge_row(const MergeProblem& p, int batch, int head, int row) {
  const double lse_a = load(p.lse_a, p.lse_a.offset(batch, head, row));
  const double lse_b = load(p.lse_b, p.lse_b.offset(batch, head, row));
  const Softmax softmax({lse_a, lse_b});
  for (int d = 0; d < p.dim; ++d) {
    const double a = lse_a == kHidden ? 0 : load(p.out_a, p.out_a.offset(batch, head, row, d));
    const double b = lse_b == kHidden ? 0 : load(p.out_b, p.out_b.offset(batch, head, row, d));
    store(p.out, p.out.offset(batch, head, row, d),
          (softmax.weights[0] * a) + (softmax.weights[1] * b));
  }
  store(p.lse, p.lse.offset(batch, head, row), softmax.lse);
}

}  // namespace

void run(const AttentionProblem& problem) {
  if (problem.layout != KvLayout::kDense) clear_padding(problem);
  for (int batch = 0; batch < problem.batch; ++batch) {
    const Request request = problem.request(batch);
    for (int head = 0; head < problem.heads; ++head) {
      const int kv_head = head / problem.group_size();
      for (int index = 0; index < request.q_len; ++index) {
        attend(
            problem,
            {.batch = batch, .head = head, .kv_head = kv_head, .index = index, .request = request});
      }
    }
  }
}

void run(const CacheWriteProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) {
    const std::int64_t slot = problem.slot(token);
    if (slot < 0) continue;
    const auto write = [&](const Strided& source, const Strided& cache, const HeadScale& scale,
                           int dim) {
      for (int head = 0; head < problem.kv_heads; ++head) {
        for (int d = 0; d < dim; ++d) {
          store(cache, cache.offset(slot / problem.page_size, head, slot % problem.page_size, d),
                load(source, source.offset(0, head, token, d)) / scale.at(0, head));
        }
      }
    };
    write(problem.k, problem.k_cache, problem.k_scale, problem.dim);
    write(problem.v, problem.v_cache, problem.v_scale, problem.value_dim);
  }
}

void run(const MergeProblem& problem) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int head = 0; head < problem.heads; ++head) {
      for (int row = 0; row < problem.rows; ++row) merge_row(problem, batch, head, row);
    }
  }
}

}  // namespace tilewright::reference
