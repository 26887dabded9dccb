#include "ops/moe/routed_plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dispatch/dispatch.h"
#include "ops/moe/op.h"
#include "ops/moe/plan.h"
#include "ops/moe/routing_steps.h"

namespace tilewright {
namespace {

constexpr std::size_t kAlignment = MoeSteps::kAlignment;

Setting setting_of(const RoutedMoeProblem& problem, const Target& target, Backend backend) {
  return setting_of(problem.gpu, target, name_of(backend));
}

/// `moe`'s own choice is tuned and remembered, so it is taken whenever the back end allows.
MoePlan plan_layer(const MoeProblem& layer, const Setting& setting) {
  Setting open = setting;
  open.backend = {};
  const MoePlan usual(layer, open);
  return usual.has_gemms_of(setting.backend) ? usual : MoePlan(layer, setting);
}

class RoutedPlan {
 public:
  RoutedPlan(const RoutedMoeProblem& problem, const Setting& setting)
      : problem_(problem),
        routing_backend_(MoePlan::for_other_steps(setting).backend),
        steps_(problem),
        layer_(plan_layer(steps_.layer, setting)) {}

  [[nodiscard]] double cost(const Target& target) const {
    return steps_.cost(target, routing_backend_) + layer_.cost(steps_.layer, target);
  }

  [[nodiscard]] std::size_t workspace_size() const {
    return kAlignment + steps_.bytes + layer_.workspace_size();
  }

  void run(Launch launch) const {
    const auto base = round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment);
    const RoutingSteps steps(problem_, base);
    launch.workspace = reinterpret_cast<void*>(base + steps.bytes);
    steps.run(launch, routing_backend_);
    layer_.run(steps.layer, launch);
  }

 private:
  const RoutedMoeProblem& problem_;
  std::string_view routing_backend_;
  RoutingSteps steps_;
  MoePlan layer_;
};

/// Empty if some operator takes the GEMM. Otherwise, the first reason that is given.
std::string_view refusal_of(const GemmProblem& gemm, const Setting& setting, bool never_run) {
  std::string_view first;
  for (const auto& [info, reason] : Candidates(gemm, setting).refusals()) {
    if (!is_allowed(*info, setting.backend) || info->never_run != never_run) continue;
    if (reason.empty()) return {};
    if (first.empty()) first = reason;
  }
  return first;
}

class StepsOperator final : public Operator<RoutedMoeProblem> {
 public:
  /// It leaves the features to its GEMMs.
  StepsOperator(Backend backend, bool never_run)
      : Operator({.name = std::string(name_of(backend)) + ".steps",
                  .backend = backend,
                  .never_run = never_run,
                  .features = kAllFeatures}) {}

  [[nodiscard]] std::string_view refusal(const RoutedMoeProblem& problem,
                                         const Target& target) const override {
    const MoeSteps steps(RoutingSteps(problem).layer, MoePlan::kStandIn);
    const Setting setting = setting_of(problem, target, info().backend);
    const std::string_view reason = refusal_of(steps.up, setting, info().never_run);
    return reason.empty() ? refusal_of(steps.down, setting, info().never_run) : reason;
  }

  [[nodiscard]] double cost(const RoutedMoeProblem& problem, const Target& target) const override {
    return plan(problem, target).cost(target);
  }

  [[nodiscard]] std::size_t workspace_size(const RoutedMoeProblem& problem,
                                           const Target& target) const override {
    return plan(problem, target).workspace_size();
  }

  void run(const RoutedMoeProblem& problem, const Launch& launch) const override {
    plan(problem, launch.target).run(launch);
  }

 private:
  [[nodiscard]] RoutedPlan plan(const RoutedMoeProblem& problem, const Target& target) const {
    return {problem, setting_of(problem, target, info().backend)};
  }
};

}  // namespace

void add_steps_operator(OperatorList<RoutedMoeProblem>& list, Backend backend) {
  const Device::Kind kind = backend == Backend::kCpu ? Device::Kind::kCpu : Device::Kind::kCuda;
  const auto has_gemms = [&](bool never_run) {
    return std::ranges::any_of(operators_on<GemmProblem>(kind), [&](const auto& gemm) {
      return gemm->info().backend == backend && gemm->info().never_run == never_run;
    });
  };
  const bool has_run = has_gemms(false);
  if (has_run || has_gemms(true))
    list.push_back(std::make_unique<StepsOperator>(backend, !has_run));
}

template <>
const Operator<RoutedMoeProblem>* tune::tuned_choice(const RoutedMoeProblem& problem, Device device,
                                                     const Target& target) {
  if (current_winners<GemmProblem>.load(std::memory_order_acquire) == nullptr) return nullptr;
  const MoeSteps steps(RoutingSteps(problem).layer, MoePlan::kStandIn);
  const auto* up = tuned_choice(steps.up, device, target);
  if (up == nullptr || !up->info().never_run) return nullptr;
  const auto* down = tuned_choice(steps.down, device, target);
  if (down == nullptr || down->info().backend != up->info().backend) return nullptr;
  for (const auto& candidate : operators_on<RoutedMoeProblem>(device.kind)) {
    const OperatorInfo& info = candidate->info();
    const bool is_steps = dynamic_cast<const StepsOperator*>(candidate.get()) != nullptr;
    if (is_steps && info.never_run && info.backend == up->info().backend) return candidate.get();
  }
  return nullptr;
}

void reference::run(const RoutedMoeProblem& problem) {
  const RoutedPlan plan(problem, setting_of(problem, {}, Backend::kReference));
  std::vector<std::byte> workspace(plan.workspace_size());
  plan.run({.workspace = workspace.data()});
}

}  // namespace tilewright
