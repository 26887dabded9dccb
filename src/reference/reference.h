// Scalar fp64 definitions of every operation. They are the specification: slow, and plain enough
// to check by eye.
#pragma once

#include "ops/attention/problem.h"
#include "ops/kv_cache/problem.h"
#include "ops/gemm/problem.h"
#include "ops/merge/problem.h"
#include "ops/quantize/problem.h"
#include "ops/moe/problem.h"

namespace tilewright::reference {

void run(const AttentionProblem& problem);
void run(const CacheWriteProblem& problem);
void run(const MergeProblem& problem);
void run(const GemmProblem& problem);
void run(const QuantizeProblem& problem);
void run(const GatherProblem& problem);
void run(const CombineProblem& problem);

}  // namespace tilewright::reference
