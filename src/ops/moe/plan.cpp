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
  const Setting routing = for_other_steps(setting);
  gather_ = choose(steps.gather, routing);
  quantize_ = choose(steps.quantize, routing);
  combine_ = choose(steps.combine, routing);
  if (combine_ != nullptr) workspace_size_ = MoeSteps::kAlignment + steps.bytes + scratch;
}

Setting MoePlan::for_other_steps(Setting setting) {
  if (!setting.backend.starts_with(name_of(Backend::kReference))) setting.backend = {};
  return setting;
}

bool MoePlan::has_gemms_of(std::string_view backend) const {
  const auto belongs = [&](const auto* gemm) {
    return gemm == nullptr || is_allowed(gemm->info(), backend);
  };
  return belongs(up_) && belongs(down_);
}

double MoePlan::cost(const MoeProblem& problem, const Target& target) const {
  const MoeSteps steps(problem, kStandIn);
  const auto cost = [&](const auto* chosen, const auto& step) {
    return chosen != nullptr ? chosen->cost(step, target) : 0;
  };
  return cost(gather_, steps.gather) + cost(up_, steps.up) + cost(quantize_, steps.quantize) +
         cost(down_, steps.down) + cost(combine_, steps.combine);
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
