// The CUDA operators for products, and for the steps around them.
#pragma once

#include "core/gemm_problem.h"
#include "core/operator.h"
#include "core/quantize_problem.h"
#include "core/routing_problem.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<GemmProblem>& list);
void add_portable_operators(OperatorList<GemmProblem>& list);
void add_portable_operators(OperatorList<QuantizeProblem>& list);
void add_portable_operators(OperatorList<GatherProblem>& list);
void add_portable_operators(OperatorList<CombineProblem>& list);

}  // namespace tilewright::cuda
