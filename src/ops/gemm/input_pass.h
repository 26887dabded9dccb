// A pass over a, before a product with narrow weights. It gathers a's columns into the activation
// order of packed weights, so that no mainloop need know of one.
#pragma once

#include "core/operator.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::narrow_gemm {

/// Puts the pass in front of each operator of the list, under the same name. With `widens_float8`,
/// the pass also turns an fp8 a into bf16 where scale blocks of 32 are in play and the output is
/// bf16. The operator then sees 8-bit weights under 16-bit activations.
void add_input_pass(OperatorList<GemmProblem>& list, bool widens_float8);

}  // namespace tilewright::cuda::narrow_gemm
