#include "ops/moe/op.h"

#include <algorithm>

#include "dispatch/discovery.h"
#include "dispatch/recent_choices.h"
#include "ops/moe/plan.h"
#include "ops/moe/routed_plan.h"

namespace tilewright {

std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, MoePlan::kStandIn);
  const auto for_down = Candidates(steps.down, setting).ranked();
  std::vector<OperatorDescription> found;
  for (const auto* candidate : Candidates(steps.up, setting).ranked()) {
    if (std::ranges::count(for_down, candidate) == 0) continue;
    Setting forced = setting;
    forced.backend = candidate->info().name;
    found.push_back(describe(candidate->info(), MoePlan(problem, forced).workspace_size()));
  }
  return found;
}

std::vector<std::string> list_refusals(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, MoePlan::kStandIn);
  std::vector<std::string> lines = list_refusals(steps.up, setting);
  for (const std::string& line : list_refusals(steps.down, setting)) {
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

std::size_t workspace_bytes(const MoeProblem& problem, const Setting& setting) {
  return MoePlan(problem, setting).workspace_size();
}

void routed_moe(const RoutedMoeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.x.device, context);
}

void cpu::add_operators(OperatorList<RoutedMoeProblem>& list) {
  add_steps_operator(list, Backend::kCpu);
}

#if TILEWRIGHT_WITH_CUDA
void cuda::add_portable_operators(OperatorList<RoutedMoeProblem>& list) {
  add_steps_operator(list, Backend::kPortable);
}

void cuda::add_blackwell_operators(OperatorList<RoutedMoeProblem>& list) {
  add_steps_operator(list, Backend::kBlackwell);
}
#endif

#if TILEWRIGHT_WITH_HOPPER
void cuda::add_hopper_operators(OperatorList<RoutedMoeProblem>& list) {
  add_steps_operator(list, Backend::kHopper);
  add_few_tokens_operator(list);
}
#endif

const Operator<RoutedMoeProblem>*& recent_choice(const RoutedMoeProblem& problem,
                                                 const Target& target) {
  const CombineProblem& combine = problem.layer.combine;
  recent::Question<RoutedMoeProblem> question{
      .problem = problem,
      .target = target,
      .shares_memory = combine.residual.data == combine.out.data};
  RoutedMoeProblem& p = question.problem;
  recent::keep_alignment(p.route.logits.data, p.route.bias.data, p.norm.weight.data,
                         p.layer.gather.x.data, p.layer.combine.residual.data,
                         p.layer.combine.out.data);
  keep_alignments(p.layer.up);
  keep_alignments(p.layer.down);
  return recent::look_up<4>(question);
}

}  // namespace tilewright
