// Turns a Config into an operator.
#pragma once

#include "cuda/attention/hopper/kernel.cuh"
#include "cuda/attention/hopper/operator.h"

namespace tilewright::cuda::hopper {

/// Compiles a kernel for fp16 and bf16, and lists it as an operator. `teraflops` is what it
/// sustains on an H100 in long tiles, for the cost model.
template <Config C>
void add(OperatorList<AttentionProblem>& list, double teraflops) {
  static_assert(sizeof(Storage<C>) <= 227 * 1024, "more shared memory than an H100 has");
  add_operator(list, {.config = C,
                      .teraflops = teraflops,
                      .shared_bytes = sizeof(Storage<C>),
                      .for_half = attention_kernel<Instance<C, Half>>,
                      .for_bfloat16 = attention_kernel<Instance<C, BFloat16>>});
}

}  // namespace tilewright::cuda::hopper
