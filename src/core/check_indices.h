// Checks the values in a problem's index tensors, which must be in host memory. A wrong one throws
// InvalidArgument with its place, its value and the range that it must lie in.
#pragma once

#include "ops/attention/problem.h"
#include "ops/kv_cache/problem.h"
#include "ops/gemm/problem.h"

namespace tilewright {

void check_indices(const AttentionProblem& problem);
void check_indices(const CacheWriteProblem& problem);
void check_indices(const GemmProblem& problem);

}  // namespace tilewright
