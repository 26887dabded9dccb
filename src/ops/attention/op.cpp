#include "ops/attention/op.h"

#include "dispatch/dispatch.h"
#include "core/check_indices.h"

namespace tilewright {

void attention(const AttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void varlen_attention(const VarlenAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void paged_attention(const PagedAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void check_index_values(const AttentionProblem& problem, DeviceScope& scope) {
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

AttentionProblem with_a_row(AttentionProblem problem) {
  problem.batch = max(problem.batch, 1);
  problem.q_rows = max(problem.q_rows, 1);
  return problem;
}

// Operators differ in their bits, so under `batch_invariant` the choice must not depend on the
// batch. Every size that does is replaced by a typical one.
AttentionProblem priced_as(AttentionProblem problem) {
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

}  // namespace tilewright
