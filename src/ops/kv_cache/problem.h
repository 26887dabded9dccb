// A validated write of new keys and values into a paged cache, as plain data for every back end.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"

namespace tilewright {

/// Each element is divided by its scale in fp32, then rounded to nearest even. In fp8, finite
/// values saturate and infinities become NaN.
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

  /// What is rounded into the cache. A finite value bound for fp8 must not overflow on the way.
  [[nodiscard]] TW_HOST_DEVICE float scaled(float value, float scale) const {
    const float quotient = value / scale;
    const bool saturates = size_of(k_cache.dtype) == 1 && std::fabs(value) <= FLT_MAX && scale != 0;
    return saturates ? clamp(quotient, -FLT_MAX, FLT_MAX) : quotient;
  }
};

}  // namespace tilewright
