// Turns a Config into an operator.
#pragma once

#include "ops/attention/hopper/kernel.cuh"
#include "ops/attention/hopper/operator.h"

namespace tilewright::cuda::hopper {

/// Compiles a kernel for fp16 and bf16, and lists it as an operator. `teraflops` is what it
/// sustains on an H100 in long tiles, for the cost model.
template <Config C>
void add(OperatorList<AttentionProblem>& list, double teraflops) {
  static_assert(C.dim % 16 == 0 && C.value_dim % 16 == 0 && C.held_columns % 16 == 0,
                "wgmma takes 16 columns at a time");
  static_assert(C.held_columns <= C.dim);
  static_assert(C.keys % 32 == 0 && C.keys <= 128, "a thread's part of a mask is one word");
  static_assert(C.cluster == 1 || C.transport == Transport::kTma, "only TmaLoader multicasts");
  static_assert(!C.overlaps_pv || !C.widens(), "HalfQueries comes before the tanh");
  static_assert(!C.wide() || C.consumers == 2);
  static_assert(C.ctas_per_sm * (sizeof(Storage<C>) + 1024) <= 228 * 1024,
                "more shared memory than an H100 has");
  // e4m3 queries have only the kernel whose output is bf16.
  using ForHalf = std::conditional_t<C.multiplies_float8(), BFloat16, Half>;
  add_operator(list, {.config = C,
                      .teraflops = teraflops,
                      .shared_bytes = sizeof(Storage<C>),
                      .for_half = attention_kernel<Instance<C, ForHalf>>,
                      .for_bfloat16 = attention_kernel<Instance<C, BFloat16>>});
}

}  // namespace tilewright::cuda::hopper
