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

using WholeLayer = Operator<RoutedMoeProblem>;

const OperatorList<RoutedMoeProblem>& whole_layers() {
  static const auto kOperators = [] {
    OperatorList<RoutedMoeProblem> list;
#if TILEWRIGHT_WITH_HOPPER
    cuda::add_fused_operator(list);
    cuda::add_few_tokens_operator(list);
#endif
    return list;
  }();
  return kOperators;
}

/// Whether the setting allows the operator, and it takes one token of the layer: support must not
/// depend on their number. Throws if it is named and does not.
bool supports(const WholeLayer& whole, const MoeProblem& problem, const Setting& setting) {
  if (setting.device.kind == Device::Kind::kCpu || !is_allowed(whole.info(), setting.backend)) {
    return false;
  }
  std::string_view reason =
      architecture_refusal(whole.info().backend, setting.arch_specific ? setting.target.sm : 0);
  RoutedMoeProblem one_token{.layer = problem};
  one_token.layer.gather.tokens = 1;
  if (reason.empty()) reason = whole.refusal(one_token, setting.target);
  if (!reason.empty() && setting.backend == whole.info().name) {
    reject_all({{&whole.info(), reason}}, setting.backend, setting.device);
  }
  return reason.empty();
}

/// What a call of `moe` runs: an operator for the whole layer, or the steps. If the one that is
/// named cannot take so many tokens, the choice is open again.
class LayerPlan {
 public:
  LayerPlan(const MoeProblem& problem, Setting setting)
      : problem_{.layer = problem}, target_(setting.target) {
    for (const auto& whole : whole_layers()) {
      if (setting.backend != whole->info().name || !supports(*whole, problem, setting)) continue;
      if (fits(*whole)) {
        whole_ = whole.get();
        return;
      }
      setting.backend = {};
    }
    steps_.emplace(problem, setting);
    std::optional<double> least;
    for (const auto& whole : whole_layers()) {
      if (!supports(*whole, problem, setting) || !fits(*whole)) continue;
      if (!least) least = steps_->cost(problem, target_);
      if (const double cost = whole->cost(problem_, target_); cost < *least) {
        whole_ = whole.get();
        least = cost;
      }
    }
    if (whole_ != nullptr) steps_.reset();
  }

  /// Null if the steps run.
  [[nodiscard]] const WholeLayer* whole() const { return whole_; }

  [[nodiscard]] std::size_t workspace_size() const {
    return steps_ ? steps_->workspace_size() : whole_->workspace_size(problem_, target_);
  }

  void run(const Launch& launch) const {
    steps_ ? steps_->run(problem_.layer, launch) : whole_->run(problem_, launch);
  }

 private:
  [[nodiscard]] bool fits(const WholeLayer& whole) const {
    return !has_empty_output(problem_) && whole.refusal(problem_, target_).empty();
  }

  RoutedMoeProblem problem_;
  Target target_;
  const WholeLayer* whole_ = nullptr;
  std::optional<MoePlan> steps_;
};

}  // namespace

std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting) {
  const auto described = [&](const OperatorInfo& info) {
    Setting forced = setting;
    forced.backend = info.name;
    return describe(info, LayerPlan(problem, forced).workspace_size());
  };
  std::vector<const WholeLayer*> wholes;
  for (const auto& whole : whole_layers()) {
    if (!supports(*whole, problem, setting)) continue;
    if (setting.backend == whole->info().name) return {described(whole->info())};
    wholes.push_back(whole.get());
  }

  const MoeSteps steps(problem, MoePlan::kStandIn);
  const auto for_down = Candidates(steps.down, setting).ranked();
  std::vector<OperatorDescription> found;
  for (const auto* candidate : Candidates(steps.up, setting).ranked()) {
    if (std::ranges::count(for_down, candidate) > 0) found.push_back(described(candidate->info()));
  }
  for (const WholeLayer* whole : wholes) {
    const bool is_chosen = LayerPlan(problem, setting).whole() == whole;
    found.insert(is_chosen ? found.begin() : found.end(), described(whole->info()));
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
  add_fused_operator(list);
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
