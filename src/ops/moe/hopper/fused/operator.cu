// Launches the fused expert layer.
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/argument.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
#include "ops/moe/hopper/fused/cost.h"
#include "ops/moe/hopper/fused/kernel.cuh"
#include "ops/moe/op.h"
#include "ops/moe/routing_steps.h"
#include "ops/moe/steps.h"

namespace tilewright::cuda::fused_moe {
namespace {

CUtensorMap describe_weights(const GemmProblem& product, int fetched_bytes) {
  const Matrix& b = product.b;
  const int bytes = size_of(b.dtype);
  const std::int64_t column_bytes = b.column * bytes;
  const bool gated = product.gated();
  return make_tensor_map(
      reinterpret_cast<std::uintptr_t>(b.data), product.k,
      {{{product.out_columns(), column_bytes * (gated ? product.gate_column(1) : 1), kSlabColumns},
        {gated ? 2 : 1, gated ? column_bytes * product.up_column(0) : 0},
        {product.batch, b.batch * bytes}}},
      fetched_bytes, bytes);
}

template <class Element>
auto kernel_for(const MoeProblem& problem) {
  return is_fp8(problem.up.a.dtype) ? layer_kernel<Config<Element, true>>
                                    : layer_kernel<Config<Element, false>>;
}

/// The workspace holds the routing's buffers, the layer's, and the kernel's counts.
struct Steps {
  explicit Steps(const RoutedMoeProblem& problem, std::uintptr_t base = MoeSteps::kAlignment)
      : routing(problem, base),
        layer(routing.layer, base + routing.bytes, MoeSteps::Tokens::kInPlace),
        progress(reinterpret_cast<Progress*>(base + routing.bytes + layer.bytes)) {}

  [[nodiscard]] std::size_t bytes() const { return routing.bytes + layer.bytes + sizeof(Progress); }

  RoutingSteps routing;
  MoeSteps layer;
  Progress* progress;
};

Params make_params(const Steps& steps, const Launch& launch) {
  constexpr int kSpansForASummer = 4;
  const MoeSteps& layer = steps.layer;
  const Plan plan = make_plan(layer, launch.target);
  const int spans = ceil_div(layer.combine.hidden, kSpanColumns);
  return {plan,
          Choices(layer.gather),
          {layer.up, layer.down},
          {.problem = layer.combine,
           .first_cached_row = first_cached_row(layer.combine),
           .spans = Divisor(spans),
           .workers = min(plan.workers, ceil_div(layer.combine.tokens * spans, kSpansForASummer))},
          steps.progress,
          fresh_token(&steps.progress->open, 1, launch),
          {describe_weights(layer.up, plan.fetched_bytes),
           describe_weights(layer.down, plan.fetched_bytes)}};
}

class FusedOperator final : public Operator<RoutedMoeProblem> {
 public:
  FusedOperator()
      : Operator({.name = "hopper.fused",
                  .backend = Backend::kHopper,
                  .tile_rows = most_rows(/*float8=*/false),
                  .tile_columns = kSlabs * kSlabColumns}) {}

  [[nodiscard]] std::string_view refusal(const RoutedMoeProblem& problem,
                                         const Target& /*target*/) const override {
    return fused_moe::refusal(RoutingSteps(problem).layer);
  }

  [[nodiscard]] double cost(const RoutedMoeProblem& problem, const Target& target) const override {
    return RoutingSteps(problem).cost(target) +
           fused_moe::cost(make_plan(problem.layer, target), problem.layer);
  }

  [[nodiscard]] std::size_t workspace_size(const RoutedMoeProblem& problem,
                                           const Target& /*target*/) const override {
    return MoeSteps::kAlignment + Steps(problem).bytes();
  }

  void run(const RoutedMoeProblem& problem, const Launch& launch) const override {
    const Steps steps(problem, round_up(reinterpret_cast<std::uintptr_t>(launch.workspace),
                                        MoeSteps::kAlignment));
    const MoeSteps& layer = steps.layer;
    steps.routing.run(launch);
    const Params params = make_params(steps, launch);
    const bool is_half = layer.gather.x.dtype == DType::kFloat16;
    launch_kernel(is_half ? kernel_for<Half>(layer) : kernel_for<BFloat16>(layer),
                  {.grid = dim3(params.workers),
                   .threads = kThreads,
                   .shared_bytes = params.shared.bytes(),
                   .pdl = true},
                  launch, params);
  }
};

}  // namespace
}  // namespace tilewright::cuda::fused_moe

namespace tilewright::cuda {

void add_fused_operator(OperatorList<RoutedMoeProblem>& list) {
  list.push_back(std::make_unique<fused_moe::FusedOperator>());
}

}  // namespace tilewright::cuda
