// Launches a portable GEMM kernel, with a CTA for each split of each tile.
#pragma once

#include <cstdint>
#include <limits>

#include "cuda/runtime.h"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {

template <class AnyPlan>
void launch_tiles(void (*kernel)(AnyPlan), AnyPlan plan, int threads, int shared_bytes,
                  const Launch& launch) {
  constexpr std::int64_t kLargestGrid = std::numeric_limits<int>::max();
  for (; plan.first_cta < plan.ctas(); plan.first_cta += kLargestGrid) {
    const auto ctas = static_cast<unsigned>(min(plan.ctas() - plan.first_cta, kLargestGrid));
    launch_kernel(kernel,
                  {.grid = dim3(ctas, plan.split_k.splits),
                   .threads = threads,
                   .shared_bytes = shared_bytes,
                   .pdl = true},
                  launch, plan);
  }
}

}  // namespace tilewright::cuda::portable_gemm
