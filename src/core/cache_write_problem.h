// A validated write of new keys and values into a paged cache, as plain data for every back end.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/host_device.h"

namespace tilewright {

/// Each element is divided by its scale in fp32, then rounded to nearest even; fp8 saturates.
struct CacheWriteProblem {
  int tokens = 0, kv_heads = 0, dim = 0, value_dim = 0;
  int page_size = 0, pages = 0;

  Strided k, v;              ///< Both fp16, bf16 or fp32. Rows are tokens.
  Strided k_cache, v_cache;  ///< Both fp16, bf16, fp32, e4m3 or e5m2. Rows are a page's slots.
  Indices slots;
  HeadScale k_scale, v_scale;  ///< The same for every request.

  /// A token's page * page_size + offset, or -1 if that lies outside the pool.
  [[nodiscard]] TW_HOST_DEVICE std::int64_t slot(int token) const {
    const std::int64_t entry = slots.at(token);
    return entry >= 0 && entry < std::int64_t{pages} * page_size ? entry : -1;
  }
};

}  // namespace tilewright
