// The operators that take any problem: the append step, and then one of attention's operators.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "dispatch/dispatch.h"
#include "ops/append_attention/op.h"
#include "ops/append_attention/steps.h"

namespace tilewright {
namespace {

class TwoSteps final : public Operator<AppendAttentionProblem> {
 public:
  TwoSteps(const Operator<AttentionProblem>& attention, Device::Kind kind)
      : Operator(attention.info()), attention_(&attention), kind_(kind) {}

  [[nodiscard]] const Operator<AttentionProblem>* attention() const { return attention_; }

  [[nodiscard]] std::string_view refusal(const AppendAttentionProblem& problem,
                                         const Target& target) const override {
    return attention_->refusal(AppendSteps(problem, target).attention, target);
  }

  [[nodiscard]] double cost(const AppendAttentionProblem& problem,
                            const Target& target) const override {
    const AppendSteps steps(problem, target);
    return appender(steps, target).cost(steps.append, target) +
           attention_->cost(steps.attention, target);
  }

  [[nodiscard]] std::size_t workspace_size(const AppendAttentionProblem& problem,
                                           const Target& target) const override {
    const AppendSteps steps(problem, target);
    return steps.bytes + attention_->workspace_size(steps.attention, target);
  }

  void run(const AppendAttentionProblem& problem, const Launch& launch) const override {
    const auto base = reinterpret_cast<std::uintptr_t>(launch.workspace);
    const AppendSteps steps(problem, launch.target, base);
    Launch rest = launch;
    rest.workspace = reinterpret_cast<void*>(base + steps.bytes);
    appender(steps, launch.target).run(steps.append, rest);
    attention_->run(steps.attention, rest);
  }

 private:
  [[nodiscard]] const Operator<AppendProblem>& appender(const AppendSteps& steps,
                                                        const Target& target) const {
    const Setting setting{.device = {.kind = kind_}, .target = target};
    return Candidates(steps.append, setting).best();
  }

  const Operator<AttentionProblem>* attention_;
  Device::Kind kind_;
};

}  // namespace

template <Device::Kind kKind>
void add_two_step_operators(OperatorList<AppendAttentionProblem>& list) {
  for (const auto& attention : operators_on<AttentionProblem>(kKind)) {
    if (attention->info().backend == Backend::kReference) continue;
    list.push_back(std::make_unique<TwoSteps>(*attention, kKind));
  }
}

template void add_two_step_operators<Device::Kind::kCpu>(OperatorList<AppendAttentionProblem>&);
template void add_two_step_operators<Device::Kind::kCuda>(OperatorList<AppendAttentionProblem>&);

template <>
const Operator<AppendAttentionProblem>* tune::tuned_choice(const AppendAttentionProblem& problem,
                                                           Device device, const Target& target) {
  const auto* winner = tuned_choice(AppendSteps(problem, target).attention, device, target);
  if (winner == nullptr) return nullptr;
  const Setting untuned{.device = device, .target = target, .follows_tuning = false};
  if (dynamic_cast<const TwoSteps*>(&Candidates(problem, untuned).best()) == nullptr)
    return nullptr;
  for (const auto& candidate : operators_on<AppendAttentionProblem>(device.kind)) {
    const auto* steps = dynamic_cast<const TwoSteps*>(candidate.get());
    if (steps != nullptr && steps->attention() == winner) return steps;
  }
  return nullptr;
}

}  // namespace tilewright
