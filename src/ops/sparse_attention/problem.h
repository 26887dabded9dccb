// Validated sparse attention, as plain data for every back end. A query is one token with all its
// heads, so its heads are the rows of a tile. The tensors have the axes of paged attention's.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright {

/// A cache, and each query's list of slots in it.
struct KeyLists {
  KeyCache cache;
  Indices slots;    ///< By (query, entry).
  Indices lengths;  ///< Null if every entry counts.
  int width = 0;    ///< Entries in a row.

  /// How many entries count, or -1 if `lengths` cannot be right.
  [[nodiscard]] TW_HOST_DEVICE int length(int query) const {
    const std::int64_t stored = lengths.data != nullptr ? lengths.at(query) : width;
    return stored >= 0 && stored <= width ? static_cast<int>(stored) : -1;
  }
};

struct SparseAttentionProblem {
  int queries = 0, heads = 0, dim = 0, value_dim = 0;  ///< queries x heads is at most kMaxLength.

  Strided q, out;           ///< By (head, row, column), where rows are queries.
  Strided lse, max_logits;  ///< fp32, by (head, row). Null if not wanted.
  Strided sinks;            ///< Any float type, by head. Null if there are none.
  /// The two have one layout and type. With no extra cache, the second has a width of 0.
  KeyLists lists[2];

  double scale = 1.0;
  bool batch_invariant = false;

  [[nodiscard]] TW_HOST_DEVICE CacheLayout layout() const { return lists[0].cache.layout; }
  /// The most keys that a query can have.
  [[nodiscard]] TW_HOST_DEVICE int width() const { return lists[0].width + lists[1].width; }
};

/// Calls visit(cache, place) for each of a query's keys, in order. The lists have been checked.
template <class Visit>
void for_each_key(const SparseAttentionProblem& problem, int query, Visit visit) {
  for (const KeyLists& lists : problem.lists) {
    for (int entry = 0, length = lists.length(query); entry < length; ++entry) {
      const std::int64_t slot = lists.slots.at(query, entry);
      if (slot >= 0) visit(lists.cache, lists.cache.place_of(static_cast<int>(slot)));
    }
  }
}

}  // namespace tilewright
