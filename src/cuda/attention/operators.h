// What the CUDA back ends add to the list of attention operators.
#pragma once

#include "core/attention_problem.h"
#include "core/operator.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list);
void add_portable_operators(OperatorList<AttentionProblem>& list);

}  // namespace tilewright::cuda
