#include "ops/moe/routing_steps.h"

#include "dispatch/dispatch.h"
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
    : gpu(problem.gpu), route(problem.route), layer(problem.layer) {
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

double RoutingSteps::cost(const Target& target, std::string_view backend) const {
  double sum = 0;
  for_each_step(*this, setting_of(gpu, target, backend),
                [&](const auto& chosen, const auto& step) { sum += chosen.cost(step, target); });
  return sum;
}

void RoutingSteps::run(const Launch& launch, std::string_view backend) const {
  for_each_step(*this, setting_of(gpu, launch.target, backend),
                [&](const auto& chosen, const auto& step) { chosen.run(step, launch); });
}

Setting setting_of(int gpu, const Target& target, std::string_view backend) {
  return {.device = target.sm == 0 ? Device::cpu() : Device::cuda(gpu),
          .target = target,
          .backend = backend};
}

}  // namespace tilewright
