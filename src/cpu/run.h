// Each operation on the CPU, with one instruction set's kernels and `launch.target.processors`
// threads at most. The number of threads never changes a result's bits.
#pragma once

#include <cstddef>

#include "ops/attention/problem.h"
#include "ops/kv_cache/problem.h"
#include "ops/gemm/problem.h"
#include "ops/merge/problem.h"
#include "core/operator.h"
#include "ops/quantize/problem.h"
#include "ops/moe/problem.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

std::size_t attention_workspace_size(const AttentionProblem& problem, const Target& target);

void run(const AttentionProblem& problem, const Kernels& kernels, const Launch& launch);
void run(const CacheWriteProblem& problem, const Kernels& kernels, const Launch& launch);
void run(const MergeProblem& problem, const Kernels& kernels, const Launch& launch);
void run(const QuantizeProblem& problem, const Kernels& kernels, const Launch& launch);
void run(const GatherProblem& problem, const Kernels& kernels, const Launch& launch);
void run(const CombineProblem& problem, const Kernels& kernels, const Launch& launch);

/// A problem of one row, on the calling thread.
void quantize_row(const QuantizeProblem& problem, const Kernels& kernels);

/// Query rows in all requests and heads.
inline double total_rows(const AttentionProblem& problem) {
  const double copies = problem.layout == KvLayout::kDense ? problem.batch : 1;
  return copies * problem.heads * problem.q_rows;
}

// A bound on a problem's arithmetic, in steps of one element.
inline double steps(const AttentionProblem& problem) {
  return total_rows(problem) * (problem.kv_rows + 1) * (problem.dim + problem.value_dim);
}
inline double steps(const CacheWriteProblem& problem) {
  return 1.0 * problem.tokens * problem.kv_heads * (problem.dim + problem.value_dim);
}
inline double steps(const MergeProblem& problem) {
  return 2.0 * problem.batch * problem.heads * problem.rows * problem.dim;
}
inline double steps(const GemmProblem& problem) {
  const double copies = problem.grouped ? 1 : problem.batch;
  return copies * problem.rows * problem.columns * (problem.depth + 1);
}
inline double steps(const QuantizeProblem& problem) {
  return 4.0 * problem.batch * problem.rows * problem.columns;
}
inline double steps(const GatherProblem& problem) {
  return 1.0 * problem.tokens * problem.top_k * (problem.hidden + 1);
}
inline double steps(const CombineProblem& problem) {
  return 1.0 * problem.tokens * (problem.top_k + 1) * problem.hidden;
}

/// A small problem is done before other threads would wake.
template <class Problem>
int threads_for(const Problem& problem, const Target& target) {
  return steps(problem) < 32768 ? 1 : target.processors;
}

}  // namespace tilewright::cpu
