// What the CUDA back ends add to the lists of operators for attention and its two helpers.
#pragma once

#include "ops/attention/problem.h"
#include "ops/kv_cache/problem.h"
#include "ops/merge/problem.h"
#include "core/operator.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list);
void add_portable_operators(OperatorList<AttentionProblem>& list);
void add_portable_operators(OperatorList<MergeProblem>& list);
void add_portable_operators(OperatorList<CacheWriteProblem>& list);

}  // namespace tilewright::cuda
