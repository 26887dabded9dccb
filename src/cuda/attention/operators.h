// What the CUDA back ends add to the lists of operators for attention and its two helpers.
#pragma once

#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/merge_problem.h"
#include "core/operator.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list);
void add_portable_operators(OperatorList<AttentionProblem>& list);
void add_portable_operators(OperatorList<MergeProblem>& list);
void add_portable_operators(OperatorList<CacheWriteProblem>& list);

}  // namespace tilewright::cuda
