// Scalar fp64 definitions of every operation. They are the specification: slow, and plain enough
// to check by eye.
#pragma once

#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/merge_problem.h"

namespace tilewright::reference {

void run(const AttentionProblem& problem);
void run(const CacheWriteProblem& problem);
void run(const MergeProblem& problem);

}  // namespace tilewright::reference
