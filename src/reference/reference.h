// Scalar fp64 definitions of every operation. They are the specification: slow, and plain enough
// to check by eye.
#pragma once

#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/gemm_problem.h"
#include "core/merge_problem.h"
#include "core/quantize_problem.h"
#include "core/routing_problem.h"

namespace tilewright::reference {

void run(const AttentionProblem& problem);
void run(const CacheWriteProblem& problem);
void run(const MergeProblem& problem);
void run(const GemmProblem& problem);
void run(const QuantizeProblem& problem);
void run(const GatherProblem& problem);
void run(const CombineProblem& problem);

}  // namespace tilewright::reference
