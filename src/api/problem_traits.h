// What dispatch asks about each kind of problem: whether there is anything to write, which problem
// to rank operators by, and whether its index tensors hold valid values.
#pragma once

#include <type_traits>

#include "api/device_scope.h"
#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/check_indices.h"
#include "core/gemm_problem.h"
#include "core/host_device.h"
#include "core/merge_problem.h"
#include "core/quantize_problem.h"
#include "core/routing_problem.h"

namespace tilewright {

inline bool has_empty_output(const AttentionProblem& problem) {
  const bool no_requests = problem.layout == KvLayout::kDense && problem.batch == 0;
  return no_requests || problem.heads == 0 || problem.q_rows == 0;
}

inline bool has_empty_output(const CacheWriteProblem& problem) {
  return problem.tokens == 0 || problem.kv_heads == 0 || problem.pages == 0;
}

inline bool has_empty_output(const MergeProblem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.rows == 0;
}

inline bool has_empty_output(const GemmProblem& problem) {
  return problem.batch == 0 || problem.rows == 0 || problem.columns == 0;
}

inline bool has_empty_output(const QuantizeProblem& problem) {
  return problem.batch == 0 || problem.rows == 0 || problem.columns == 0;
}

inline bool has_empty_output(const GatherProblem& problem) {
  return problem.tokens == 0 || problem.top_k == 0 || problem.hidden == 0;
}

inline bool has_empty_output(const CombineProblem& problem) {
  return problem.tokens == 0 || problem.hidden == 0;
}

/// What an operator is asked about in place of a problem with no rows, so that its answer holds for
/// any other number of them.
template <class Problem>
Problem with_a_row(Problem problem) {
  if constexpr (std::is_same_v<Problem, GemmProblem>) {
    problem.rows = max(problem.rows, 1);
  } else if constexpr (std::is_same_v<Problem, AttentionProblem>) {
    problem.batch = max(problem.batch, 1);
    problem.q_rows = max(problem.q_rows, 1);
  }
  return problem;
}

/// Operators differ in their bits, so under `batch_invariant` the choice must not depend on the
/// batch. Every size that does is replaced by a typical one.
inline AttentionProblem priced_as(AttentionProblem problem) {
  if (!problem.batch_invariant) return problem;
  constexpr int kBatch = 16;
  constexpr int kQueries = 512;
  constexpr int kKeys = 4096;
  problem.batch = kBatch;
  if (problem.layout == KvLayout::kDense) return problem;
  problem.q_rows = kBatch * kQueries;
  problem.kv_rows = problem.layout == KvLayout::kPacked ? kBatch * kKeys : kKeys;
  if (problem.layout == KvLayout::kPaged)
    problem.pages = kBatch * ceil_div(kKeys, problem.page_size);
  return problem;
}

inline void check_index_values(const AttentionProblem& problem, DeviceScope& scope) {
  if (problem.layout == KvLayout::kDense || !scope.checks_indices()) return;
  AttentionProblem host = problem;
  host.cu_seqlens_q = scope.on_host(problem.cu_seqlens_q, problem.batch + 1);
  if (problem.layout == KvLayout::kPacked) {
    host.cu_seqlens_k = scope.on_host(problem.cu_seqlens_k, problem.batch + 1);
  } else {
    host.kv_lens = scope.on_host(problem.kv_lens, problem.batch);
    host.block_table = scope.on_host(problem.block_table, problem.batch,
                                     ceil_div(problem.kv_rows, problem.page_size));
  }
  check_indices(host);
}

inline void check_index_values(const CacheWriteProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  CacheWriteProblem host = problem;
  host.slots = scope.on_host(problem.slots, problem.tokens);
  check_indices(host);
}

inline void check_index_values(const GemmProblem& problem, DeviceScope& scope) {
  if (!problem.grouped || !scope.checks_indices()) return;
  GemmProblem host = problem;
  host.offsets = scope.on_host(problem.offsets, problem.batch);
  check_indices(host);
}

inline void check_index_values(const MergeProblem& /*problem*/, DeviceScope& /*scope*/) {}
inline void check_index_values(const QuantizeProblem& /*problem*/, DeviceScope& /*scope*/) {}

}  // namespace tilewright
