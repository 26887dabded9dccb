#include "ops/sparse_cache/argument.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/reject.h"

namespace tilewright {

KeyCache validate_key_cache(const Argument& cache, CacheLayout layout, const Argument& keys) {
  const auto index = static_cast<std::size_t>(layout);
  if (index >= kCacheLayoutNames.size()) reject("layout is ", index, ", which is no CacheLayout");
  const int dim = keys.head_dim(kMaxKeyDim);
  const bool is_plain = layout == CacheLayout::kPlain;
  const char* dimensions = is_plain ? "[pages,P,1,D]" : "[pages,P,1,bytes]";
  cache.require_rank(4, dimensions);
  if (is_plain && cache.dtype() == DType::kUInt8) {
    reject(cache.name(), " has dtype uint8, so layout must say what its bytes mean");
  }
  if (!is_plain) {
    cache.require_type(std::array{DType::kUInt8}, ", as a layout is given");
    if (dim != format_of(layout).dim) {
      reject(keys.name(), " has head dim ", dim, ", but must have ", format_of(layout).dim,
             " for layout \"", kCacheLayoutNames[index], '"');
    }
  }
  const int pages = cache.size(0);
  const int page_size = cache.size(1);
  cache.require_shape({pages, page_size, 1, is_plain ? dim : format_of(layout).token_bytes},
                      dimensions);
  if (std::int64_t{pages} * page_size > kMaxLength) {
    reject(cache.name(), " has shape ", shape_of(cache.view()), ", but must have at most ",
           kMaxLength, " slots");
  }
  // Kernels divide by the page size, so a pool of empty pages becomes one with no pages.
  return {.tensor = cache.strided(kCacheAxes),
          .layout = layout,
          .dim = dim,
          .pages = page_size == 0 ? 0 : pages,
          .page_size = Divisor(std::max(page_size, 1))};
}

}  // namespace tilewright
