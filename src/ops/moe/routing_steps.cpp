#include "ops/moe/routing_steps.h"

#include "ops/rms_norm/op.h"
#include "ops/rms_norm/pass.h"
#include "ops/route/op.h"

namespace tilewright {
namespace {

/// Calls visit(operator, problem) for each step that has something to write.
template <class Visit>
void for_each_step(const RoutingSteps& steps, const Setting& setting, Visit visit) {
  const auto choose = [&](const auto& step) {
    if (!has_empty_output(step)) visit(Candidates(step, setting).best(), step);
  };
  choose(steps.norm);
  choose(steps.route);
}

}  // namespace

RoutingSteps::RoutingSteps(const RoutedMoeProblem& problem, std::uintptr_t base)
    : route(problem.route), layer(problem.layer) {
  GatherProblem& gather = layer.gather;
  if (problem.norm.exists()) {
    const NormPass pass(problem.norm, gather.x, 1, gather.tokens, gather.hidden, base);
    norm = pass.problem();
    gather.x = norm.out;
    bytes = pass.bytes();
  }
  if (has_empty_output(route)) return;
  const auto take_choices = [&](DType dtype) {
    const Matrix choices{.data = reinterpret_cast<void*>(base + bytes),
                         .row = route.tokens > 1 ? route.top_k : 0,
                         .column = route.top_k > 1 ? 1 : 0,
                         .dtype = dtype};
    bytes +=
        round_up(static_cast<std::size_t>(layer.up.rows) * size_of(dtype), MoeSteps::kAlignment);
    return choices;
  };
  route.ids = take_choices(DType::kInt32);
  gather.expert_ids = {.data = route.ids.data, .row = route.ids.row, .column = route.ids.column};
  layer.combine.weights = route.weights = take_choices(DType::kFloat32);
}

double RoutingSteps::cost(const Setting& setting) const {
  double sum = 0;
  for_each_step(*this, setting, [&](const auto& chosen, const auto& step) {
    sum += chosen.cost(step, setting.target);
  });
  return sum;
}

void RoutingSteps::run(const Setting& setting, const Launch& launch) const {
  for_each_step(*this, setting,
                [&](const auto& chosen, const auto& step) { chosen.run(step, launch); });
}

Setting setting_of(const RoutedMoeProblem& problem, const Target& target) {
  return {.device = target.sm == 0 ? Device::cpu() : Device::cuda(problem.gpu), .target = target};
}

}  // namespace tilewright
