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
#include "ops/rms_norm/op.h"
#include "ops/rms_norm/pass.h"

namespace tilewright {
namespace {

constexpr std::size_t kAlignment = MoeSteps::kAlignment;

/// The norm, the routing and the layer, with the buffers between them in their places.
struct RoutedSteps {
  explicit RoutedSteps(const RoutedMoeProblem& problem, std::uintptr_t base = MoePlan::kStandIn)
      : route(problem.route), layer(problem.layer) {
    GatherProblem& gather = layer.gather;
    if (problem.norm.exists()) {
      const NormPass pass(problem.norm, gather.x, 1, gather.tokens, gather.hidden, base);
      norm = pass.problem();
      gather.x = norm.out;
      bytes = pass.bytes();
    }
    const auto take_choices = [&](DType dtype) {
      const Matrix choices{.data = reinterpret_cast<void*>(base + bytes),
                           .row = route.tokens > 1 ? route.top_k : 0,
                           .column = route.top_k > 1 ? 1 : 0,
                           .dtype = dtype};
      bytes += round_up(static_cast<std::size_t>(layer.up.rows) * size_of(dtype), kAlignment);
      return choices;
    };
    route.ids = take_choices(DType::kInt32);
    gather.expert_ids = {.data = route.ids.data, .row = route.ids.row, .column = route.ids.column};
    layer.combine.weights = route.weights = take_choices(DType::kFloat32);
  }

  RmsNormProblem norm;  ///< Empty if there is none.
  RouteProblem route;
  MoeProblem layer;
  std::size_t bytes = 0;  ///< Of the buffers: a multiple of kAlignment.
};

Setting setting_of(const RoutedMoeProblem& problem, const Target& target, Backend backend) {
  return {.device = target.sm == 0 ? Device::cpu() : Device::cuda(problem.gpu),
          .target = target,
          .backend = name_of(backend)};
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
      : problem_(problem), steps_(problem), layer_(plan_layer(steps_.layer, setting)) {
    const Setting others = MoePlan::for_other_steps(setting);
    if (problem.norm.exists()) norm_ = &Candidates(steps_.norm, others).best();
    route_ = &Candidates(steps_.route, others).best();
  }

  [[nodiscard]] double cost(const Target& target) const {
    return (norm_ != nullptr ? norm_->cost(steps_.norm, target) : 0) +
           route_->cost(steps_.route, target) + layer_.cost(steps_.layer, target);
  }

  /// The norm and the routing need no scratch memory.
  [[nodiscard]] std::size_t workspace_size() const {
    return kAlignment + steps_.bytes + layer_.workspace_size();
  }

  void run(Launch launch) const {
    const auto base = round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment);
    const RoutedSteps steps(problem_, base);
    launch.workspace = reinterpret_cast<void*>(base + steps.bytes);
    if (norm_ != nullptr) norm_->run(steps.norm, launch);
    route_->run(steps.route, launch);
    layer_.run(steps.layer, launch);
  }

 private:
  const RoutedMoeProblem& problem_;
  RoutedSteps steps_;
  MoePlan layer_;
  const Operator<RmsNormProblem>* norm_ = nullptr;
  const Operator<RouteProblem>* route_ = nullptr;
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
    const MoeSteps steps(RoutedSteps(problem).layer, MoePlan::kStandIn);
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
  const MoeSteps steps(RoutedSteps(problem).layer, MoePlan::kStandIn);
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
