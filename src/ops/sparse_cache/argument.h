// The checks on a cache of shared keys, which three operations take.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "core/argument.h"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright {

/// By CacheLayout.
inline constexpr std::array<std::string_view, 4> kCacheLayoutNames{"none", "v3.2", "v4", "indexer"};

inline std::span<const std::string_view> names_of(CacheLayout /*any*/) { return kCacheLayoutNames; }

/// The last dimension of `keys` is the cache's D. The caller checks a plain cache's type.
KeyCache validate_key_cache(const Argument& cache, CacheLayout layout, const Argument& keys);

}  // namespace tilewright
