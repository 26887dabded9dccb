#include "ops/moe/plan.h"

#include <algorithm>

#include "dispatch/dispatch.h"

namespace tilewright {

MoePlan::MoePlan(const MoeProblem& problem, const Setting& setting) {
  MoeSteps steps(problem, kStandIn);
  const auto choose = [&]<class Problem>(const Problem& step,
                                         const Setting& where) -> const Operator<Problem>* {
    const Operator<Problem>& chosen = Candidates(step, where).best();
    return has_empty_output(step) || has_empty_output(steps.combine) ? nullptr : &chosen;
  };
  up_ = choose(steps.up, setting);
  down_ = choose(steps.down, setting);
  const Setting routing = for_other_steps(setting);
  gather_ = choose(steps.gather, routing);
  combine_ = choose(steps.combine, routing);
  if (combine_ == nullptr) return;

  if (is_quicker_in_place(problem, setting.target)) {
    tokens_ = MoeSteps::Tokens::kInPlace;
    steps = MoeSteps(problem, kStandIn, tokens_);
  }
  const auto scratch = [&](const auto* chosen, const auto& step) -> std::size_t {
    return chosen != nullptr ? chosen->workspace_size(step, setting.target) : 0;
  };
  workspace_size_ = MoeSteps::kAlignment + steps.bytes +
                    std::max({scratch(gather_, steps.gather), scratch(up_, steps.up),
                              scratch(down_, steps.down), scratch(combine_, steps.combine)});
}

// It spares the copies, but costs the GEMM its multicast. A few choices are copied as they are
// sorted.
bool MoePlan::is_quicker_in_place(const MoeProblem& problem, const Target& target) const {
  if (problem.up.rows <= kFewChoices || up_ == nullptr || up_->info().backend != Backend::kHopper) {
    return false;
  }
  const MoeSteps in_place(problem, kStandIn, MoeSteps::Tokens::kInPlace);
  const auto cost = [&](const MoeSteps& steps) {
    return gather_->cost(steps.gather, target) + up_->cost(steps.up, target);
  };
  return up_->refusal(in_place.up, target).empty() &&
         cost(in_place) < cost(MoeSteps(problem, kStandIn));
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
  const MoeSteps steps(problem, kStandIn, tokens_);
  const auto cost = [&](const auto* chosen, const auto& step) {
    return chosen != nullptr ? chosen->cost(step, target) : 0;
  };
  return cost(gather_, steps.gather) + cost(up_, steps.up) + cost(down_, steps.down) +
         cost(combine_, steps.combine);
}

void MoePlan::run(const MoeProblem& problem, Launch launch) const {
  const auto base =
      round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), MoeSteps::kAlignment);
  const MoeSteps steps(problem, base, tokens_);
  launch.workspace = reinterpret_cast<void*>(base + steps.bytes);
  const auto run = [&](const auto* chosen, const auto& step) {
    if (chosen != nullptr) chosen->run(step, launch);
  };
  run(gather_, steps.gather);
  run(up_, steps.up);
  run(down_, steps.down);
  run(combine_, steps.combine);
}

}  // namespace tilewright
