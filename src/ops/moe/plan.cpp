#include "ops/moe/plan.h"

#include <algorithm>

#include "dispatch/dispatch.h"
#include "tilewright/gemm.h"

namespace tilewright {

MoePlan::MoePlan(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, kStandIn);
  std::size_t scratch = 0;
  const auto choose = [&]<class Problem>(const Problem& step,
                                         const Setting& where) -> const Operator<Problem>* {
    const Operator<Problem>& chosen = Candidates(step, where).best();
    if (has_empty_output(step) || has_empty_output(steps.combine)) return nullptr;
    scratch = std::max(scratch, chosen.workspace_size(step, where.target));
    return &chosen;
  };
  up_ = choose(steps.up, setting);
  down_ = choose(steps.down, setting);
  // The reference is a specification only if every step is its own.
  Setting routing = setting;
  if (!setting.backend.starts_with(name_of(Backend::kReference))) routing.backend = {};
  gather_ = choose(steps.gather, routing);
  quantize_ = choose(steps.quantize, routing);
  combine_ = choose(steps.combine, routing);
  if (combine_ != nullptr) workspace_size_ = MoeSteps::kAlignment + steps.bytes + scratch;
}

void MoePlan::run(const MoeProblem& problem, Launch launch) const {
  const auto base =
      round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), MoeSteps::kAlignment);
  const MoeSteps steps(problem, base);
  launch.workspace = reinterpret_cast<void*>(base + steps.bytes);
  const auto run = [&](const auto* chosen, const auto& step) {
    if (chosen != nullptr) chosen->run(step, launch);
  };
  run(gather_, steps.gather);
  run(up_, steps.up);
  run(quantize_, steps.quantize);
  run(down_, steps.down);
  run(combine_, steps.combine);
}

void moe(const MoeArguments& arguments, const Context& context) {
  const MoeProblem problem = validate(arguments);
  const Setting setting = setting_for(arguments.x.device, context);
  const MoePlan plan(problem, setting);
  DeviceScope scope(arguments.x.device, context);
  plan.run(problem, {.target = setting.target,
                     .stream = context.stream,
                     .workspace = scope.allocate(plan.workspace_size())});
}

}  // namespace tilewright
