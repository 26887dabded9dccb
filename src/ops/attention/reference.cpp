// The definition of attention, one query at a time.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include "core/floats.h"
#include "ops/attention/op.h"
#include "ops/attention/reference_softmax.h"

namespace tilewright::reference {
namespace {

using host::load;
using host::store;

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

double bias_at(const Strided& mask, std::int64_t offset) {
  if (mask.dtype != DType::kBool) return load(mask, offset);
  return static_cast<const std::uint8_t*>(mask.data)[offset] != 0 ? 0 : kHidden;
}

double mask_bias(const AttentionProblem& p, const Query& query, int key) {
  if (p.mask.data != nullptr) {
    return bias_at(p.mask, p.mask.offset(query.batch, query.head, query.index, key));
  }
  const int column = query.request.tree_column(key);
  if (p.tree_mask.data == nullptr || column < 0) return 0;
  return bias_at(p.tree_mask,
                 p.tree_mask.offset(0, 0, query.request.q_start + query.index, column));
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
  const Boundaries segments = p.query_boundaries();
  for (int row = 0; row < p.q_rows; ++row) {
    if (row >= segments.end_of(0) && row < segments.end_of(p.batch)) continue;
    for (int head = 0; head < p.heads; ++head) {
      for (int d = 0; d < p.value_dim; ++d) store(p.out, p.out.offset(0, head, row, d), 0);
      if (p.lse.data != nullptr) store(p.lse, p.lse.offset(0, head, row), kHidden);
    }
  }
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

}  // namespace tilewright::reference
