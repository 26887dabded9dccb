// A validated write of new keys into a cache of shared keys, as plain data for every back end.
#pragma once

#include <cstdint>

#include "core/indices.h"
#include "core/strided.h"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright {

/// A scale follows from its group's finite values. In e4m3, the others become NaN.
struct SparseWriteProblem {
  int tokens = 0;
  Matrix kv;
  KeyCache cache;
  Indices slots;

  /// -1 if it lies outside the pool.
  [[nodiscard]] TW_HOST_DEVICE int slot(int token) const {
    const std::int64_t entry = slots.at(token);
    return entry >= 0 && entry < cache.slots() ? static_cast<int>(entry) : -1;
  }
};

}  // namespace tilewright
