#include "ops/attention/op.h"

#include "dispatch/dispatch.h"
#include "dispatch/recent_choices.h"
#include "dispatch/tuned_choices.h"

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

const Operator<AttentionProblem>*& recent_choice(const AttentionProblem& problem,
                                                 const Target& target) {
  recent::Question<AttentionProblem> question{
      .problem = problem, .target = target, .shares_memory = problem.k.data == problem.v.data};
  AttentionProblem& p = question.problem;
  recent::keep_alignment(p.q.data, p.k.data, p.v.data, p.out.data, p.lse.data, p.mask.data,
                         p.tree_mask.data, p.sinks.data, p.alibi_slopes.data, p.cu_seqlens_q.data,
                         p.cu_seqlens_k.data, p.kv_lens.data, p.block_table.data, p.q_scale.data,
                         p.k_scale.data, p.v_scale.data, p.out_scale.data);
  return recent::look_up<4>(question);
}

TuningKey tuning_key(const AttentionProblem& problem, Device device) {
  return {problem.q_rows,
          problem.kv_rows,
          problem.batch,
          problem.heads,
          problem.kv_heads,
          problem.dim,
          problem.value_dim,
          problem.page_size,
          problem.band.left,
          problem.band.right,
          tune::form_of(problem.q),
          tune::form_of(problem.k),
          tune::form_of(problem.v),
          tune::form_of(problem.out),
          tune::number_of(device),
          static_cast<int>(problem.layout),
          int{needs_shaping(problem)}};
}

}  // namespace tilewright
