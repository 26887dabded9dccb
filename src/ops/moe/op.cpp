#include "ops/moe/op.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "dispatch/discovery.h"
#include "dispatch/recent_choices.h"
#include "ops/moe/plan.h"
#include "ops/moe/routed_plan.h"

namespace tilewright {

namespace {

/// The operator that runs a whole layer, if the setting allows it and it takes a token of this one.
const Operator<RoutedMoeProblem>* whole_layer([[maybe_unused]] const MoeProblem& problem,
                                              [[maybe_unused]] const Setting& setting) {
#if TILEWRIGHT_WITH_HOPPER
  const Operator<RoutedMoeProblem>& few = cuda::few_tokens_operator();
  if (setting.device.kind == Device::Kind::kCpu || !is_allowed(few.info(), setting.backend)) {
    return nullptr;
  }
  std::string_view reason =
      architecture_refusal(Backend::kHopper, setting.arch_specific ? setting.target.sm : 0);
  RoutedMoeProblem one_token{.layer = problem};
  one_token.layer.gather.tokens = 1;
  if (reason.empty()) reason = few.refusal(one_token, setting.target);
  if (reason.empty()) return &few;
  if (setting.backend == few.info().name) {
    reject_all({{&few.info(), reason}}, setting.backend, setting.device);
  }
#endif
  return nullptr;
}

/// What a call of `moe` runs: the one operator, or the steps. Support must not depend on the number
/// of tokens, so the steps also stand in where that operator is named for too many.
class LayerPlan {
 public:
  LayerPlan(const MoeProblem& problem, const Setting& setting)
      : problem_(problem), target_(setting.target), whole_(whole_layer(problem, setting)) {
    const bool is_named = whole_ != nullptr && setting.backend == whole_->info().name;
    const bool fits = whole_ != nullptr && whole_->refusal({.layer = problem}, target_).empty();
    if (is_named && fits) return;
    steps_.emplace(problem, is_named ? MoePlan::for_other_steps(setting) : setting);
    if (!fits) return;
    if (whole_->cost({.layer = problem}, target_) < steps_->cost(problem, target_)) steps_.reset();
  }

  [[nodiscard]] bool has_steps() const { return steps_.has_value(); }

  [[nodiscard]] std::size_t workspace_size() const {
    return steps_ ? steps_->workspace_size() : whole_->workspace_size({.layer = problem_}, target_);
  }

  void run(const Launch& launch) const {
    steps_ ? steps_->run(problem_, launch) : whole_->run({.layer = problem_}, launch);
  }

 private:
  const MoeProblem& problem_;
  Target target_;
  const Operator<RoutedMoeProblem>* whole_;
  std::optional<MoePlan> steps_;
};

}  // namespace

std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting) {
  const auto described = [&](const OperatorInfo& info) {
    Setting forced = setting;
    forced.backend = info.name;
    return describe(info, LayerPlan(problem, forced).workspace_size());
  };
  const Operator<RoutedMoeProblem>* whole = whole_layer(problem, setting);
  if (whole != nullptr && setting.backend == whole->info().name) return {described(whole->info())};

  const MoeSteps steps(problem, MoePlan::kStandIn);
  const auto for_down = Candidates(steps.down, setting).ranked();
  std::vector<OperatorDescription> found;
  for (const auto* candidate : Candidates(steps.up, setting).ranked()) {
    if (std::ranges::count(for_down, candidate) > 0) found.push_back(described(candidate->info()));
  }
  if (whole != nullptr) {
    found.insert(LayerPlan(problem, setting).has_steps() ? found.end() : found.begin(),
                 described(whole->info()));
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
  return LayerPlan(problem, setting).workspace_size();
}

void moe(const MoeArguments& arguments, const Context& context) {
  const MoeProblem problem = validate(arguments);
  const Setting setting = setting_for(arguments.x.device, context);
  const LayerPlan plan(problem, setting);
  DeviceScope scope(arguments.x.device, context);
  plan.run({.target = setting.target,
            .stream = context.stream,
            .workspace = scope.allocate(plan.workspace_size())});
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
