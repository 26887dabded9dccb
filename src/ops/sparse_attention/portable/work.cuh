// What the two main loops share: which heads and keys a CTA has, and where its results go.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/divisor.h"
#include "cuda/tile/chunk.cuh"
#include "ops/attention/problem.h"
#include "ops/attention/softmax.cuh"
#include "ops/sparse_attention/listed_key.cuh"
#include "ops/sparse_attention/portable/plan.h"

namespace tilewright::cuda::sparse {

inline constexpr int kThreads = 256;

struct Params {
  SparseAttentionProblem problem;
  float scale;
  Divisor head_tiles, splits;
  bool has_aligned_pages;  ///< To 16 bytes.
  /// The output, or under split-KV the fp32 sums of P V, with `batch` counting splits.
  Strided results;
  Denominator* denominators;  ///< Under split-KV: [query][head][split].

  [[nodiscard]] TW_DEVICE Denominator& denominator(int query, int head, int split) const {
    return denominators[(((query * problem.heads) + head) * splits.value()) + split];
  }
};

/// Subtracting a peak of -inf, which a row has until it sees a key, would make NaN.
TW_DEVICE float weight_of(float logit, float peak) {
  return ptx::exp2((logit - (peak == -INFINITY ? 0.0F : peak)) * ptx::kLog2E);
}

/// Adds the sink to a whole row, and returns what its sums of P V are to be multiplied by. The
/// thread that leads the row stores its LSE.
TW_DEVICE float close_row(const SparseAttentionProblem& problem, int query, int head,
                          Denominator denominator, bool leads_row) {
  RowTotal total = RowTotal::of(denominator);
  if (problem.sinks.data != nullptr) {
    total.add_sink(load_float(problem.sinks, problem.sinks.offset(0, head)));
  }
  const auto store = [&](const Strided& tensor, float value) {
    if (!leads_row || tensor.data == nullptr) return;
    static_cast<float*>(tensor.data)[tensor.offset(0, head, query)] = value;
  };
  store(problem.lse, total.lse);
  store(problem.max_logits, std::isnan(denominator.sum) ? NAN : denominator.peak);
  return total.factor;
}

TW_DEVICE float logit_of(float score, float scale, float mark) {
  return mark == 0.0F ? score * scale : mark;
}

/// One CTA's part: `Rows` heads of a query, over one split of its keys. Neighbouring CTAs have the
/// same keys, which they then find in L2.
template <int Rows>
class Work {
 public:
  struct Lookup {
    int list = 0;
    PendingIndex slot;
  };

  explicit TW_DEVICE Work(const Params& params) : params_(params) {
    const auto cta = static_cast<int>(blockIdx.x);
    first_head = cta % params.head_tiles * Rows;
    split = cta / params.head_tiles % params.splits;
    query = cta / params.head_tiles / params.splits;
    walk_ = {params.problem.lists[0].length(query), params.problem.lists[1].length(query)};
    has_wrong_length_ = walk_.length < 0 || walk_.extra_length < 0;
    if (has_wrong_length_) walk_ = {};
    blocks = walk_.share(split, params.splits.value());
  }

  [[nodiscard]] TW_DEVICE bool has_row(int row) const {
    return row < min(Rows, params_.problem.heads - first_head);
  }

  /// Starts to read an entry.
  [[nodiscard]] TW_DEVICE Lookup look_up(int block, int key) const {
    const ListWalk::Entry entry = walk_.entry(block, key);
    if (!entry.counts) return {};
    return {entry.list, PendingIndex(params_.problem.lists[entry.list].slots, query, entry.index)};
  }

  [[nodiscard]] TW_DEVICE ListedKey resolve(const Lookup& lookup) const {
    const KeyLists& lists = params_.problem.lists[lookup.list];
    return ListedKey::in(lists.cache, lookup.slot.value(lists.slots));
  }

  /// For one thread of each row. Returns what the row's sums are to be multiplied by.
  TW_DEVICE float close(int row, Denominator denominator) const {
    if (!has_row(row)) return 0.0F;
    if (has_wrong_length_) denominator.sum = NAN;
    if (params_.splits.value() == 1) {
      return close_row(params_.problem, query, first_head + row, denominator, /*leads_row=*/true);
    }
    params_.denominator(query, first_head + row, split) = denominator;
    return 1.0F;
  }

  /// For the whole CTA, from shared memory.
  template <int Pitch>
  TW_DEVICE void store(const float (&sums)[Rows][Pitch], const float (&factors)[Rows]) const {
    constexpr int kRowThreads = kMaxValueDim / kChunkSize;
    const Strided& results = params_.results;
    const int column = static_cast<int>(threadIdx.x % kRowThreads) * kChunkSize;
    const int count = params_.problem.value_dim - column;
    if (count <= 0) return;
    TW_NO_UNROLL for (auto row = static_cast<int>(threadIdx.x / kRowThreads); has_row(row);
                      row += kThreads / kRowThreads) {
      float values[kChunkSize];
      reinterpret_cast<const Chunk<float>&>(sums[row][column]).to(values);
      TW_UNROLL for (float& value : values) value *= factors[row];
      store_floats(values, results, results.offset(split, first_head + row, query, column), count);
    }
  }

  int query, first_head, split;
  Range blocks;

 private:
  const Params& params_;
  ListWalk walk_;
  bool has_wrong_length_;
};

}  // namespace tilewright::cuda::sparse
