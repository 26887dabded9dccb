// The CUDA operators for products, and for the steps around them.
#pragma once

#include "ops/gemm/problem.h"
#include "core/operator.h"
#include "ops/quantize/problem.h"
#include "ops/moe/problem.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<GemmProblem>& list);
void add_portable_operators(OperatorList<GemmProblem>& list);
void add_portable_operators(OperatorList<QuantizeProblem>& list);
void add_portable_operators(OperatorList<GatherProblem>& list);
void add_portable_operators(OperatorList<CombineProblem>& list);

}  // namespace tilewright::cuda
