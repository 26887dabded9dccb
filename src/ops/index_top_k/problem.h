// A validated choice of each query's best keys, as plain data for every back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/boundaries.h"
#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright {

inline constexpr int kMaxIndexHeads = 128;
inline constexpr int kMaxIndexDim = 128;
inline constexpr int kMaxTopK = 1 << 24;
/// No operator asks for more, however many queries and keys there are.
inline constexpr std::size_t kMaxIndexWorkspace = std::size_t{256} << 20;

/// Scores are ordered as routing's are: NaN is the greatest, and -0 ties with 0.
struct IndexProblem {
  int queries = 0, heads = 0, requests = 0, top_k = 0;
  int most_keys = 0;  ///< What a row of the table spans.

  Strided q;  ///< By (head, row, column), where rows are queries.
  Matrix weights;
  KeyCache cache;
  Indices cu_seqlens_q, visible, block_table;
  Matrix positions;
  bool fast_accum = false;

  /// Queries fall into requests + 2 segments: padding, the requests, and padding again.
  [[nodiscard]] TW_HOST_DEVICE Boundaries boundaries() const {
    return {cu_seqlens_q, requests + 1, queries};
  }

  /// How many keys a query scores, or -1 if `visible` cannot be right.
  [[nodiscard]] TW_HOST_DEVICE int keys_of(int query) const {
    const std::int64_t stored = visible.at(query);
    return stored >= 0 && stored <= most_keys ? static_cast<int>(stored) : -1;
  }

  /// The pool page in a column of a request's table, or -1 if the entry names none.
  [[nodiscard]] TW_HOST_DEVICE int page(int request, int column) const {
    const std::int64_t entry = block_table.at(request, column);
    return entry >= 0 && entry < cache.pages ? static_cast<int>(entry) : -1;
  }
  [[nodiscard]] TW_HOST_DEVICE Place place_of(int request, int key) const {
    return {.page = page(request, key / cache.page_size), .row = key % cache.page_size};
  }

  [[nodiscard]] TW_HOST_DEVICE std::int32_t& position(int query, int rank) const {
    return static_cast<std::int32_t*>(positions.data)[positions.offset(0, query, rank)];
  }
};

/// The request that has a query, or -1 for padding. The boundaries have been checked.
inline int request_of(const IndexProblem& problem, int query) {
  Range candidates{.begin = 0, .end = problem.requests + 1};  // For the first boundary past it.
  while (candidates.size() > 0) {
    const int middle = (candidates.begin + candidates.end) / 2;
    if (problem.cu_seqlens_q.at(middle) > query) {
      candidates.end = middle;
    } else {
      candidates.begin = middle + 1;
    }
  }
  return candidates.begin > problem.requests ? -1 : candidates.begin - 1;
}

}  // namespace tilewright
