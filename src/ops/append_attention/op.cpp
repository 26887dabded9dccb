#include "ops/append_attention/op.h"

#include "dispatch/dispatch.h"
#include "dispatch/recent_choices.h"

namespace tilewright {

void append_attention(const AppendAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

AppendAttentionProblem with_a_row(AppendAttentionProblem problem) {
  problem.attention = with_a_row(problem.attention);
  return problem;
}

AppendAttentionProblem priced_as(AppendAttentionProblem problem) {
  problem.attention = priced_as(problem.attention);
  return problem;
}

const Operator<AppendAttentionProblem>*& recent_choice(const AppendAttentionProblem& problem,
                                                       const Target& target) {
  recent::Question<AppendAttentionProblem> question{.problem = problem, .target = target};
  AttentionProblem& a = question.problem.attention;
  HeadTransform& t = question.problem.transform;
  recent::keep_alignment(a.q.data, a.k.data, a.v.data, a.out.data, a.lse.data, a.sinks.data,
                         a.alibi_slopes.data, a.cu_seqlens_q.data, a.kv_lens.data,
                         a.block_table.data, a.k_scale.data, a.v_scale.data,
                         question.problem.new_k.data, question.problem.new_v.data, t.q_norm.data,
                         t.k_norm.data, t.positions.data, t.cos_sin.data);
  return recent::look_up<4>(question);
}

}  // namespace tilewright
