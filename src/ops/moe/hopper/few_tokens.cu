// An expert layer for a few tokens, in two launches of the skinny GEMM. policies.cuh says how.
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "core/argument.h"
#include "ops/gemm/hopper/skinny/kernel.cuh"
#include "ops/gemm/hopper/skinny/plan.h"
#include "ops/moe/hopper/policies.cuh"
#include "ops/moe/op.h"
#include "ops/rms_norm/pass.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

constexpr int kMaxTokens = 16;
constexpr std::size_t kAlignment = NormPass::kAlignment;

/// A matrix whose rows are each a GEMM of the batch.
Matrix by_batch(Matrix matrix) {
  matrix.batch = std::exchange(matrix.row, 0);
  return matrix;
}

/// One of the two launches.
struct Step {
  GemmProblem problem;
  Operands operands;
  int rounding_block = 0;

  [[nodiscard]] Plan plan(const Target& target) const {
    return make_plan(usual_shape(problem, target, operands), problem, target, operands);
  }

  [[nodiscard]] std::string_view refusal(const Target& target) const {
    if (problem.packing.order != nullptr) return "takes no activation order";
    const bool scales_columns =
        problem.packing.global_scale != nullptr ||
        (problem.b_scale.data != nullptr && !problem.b_scale.varies_with_k());
    if (operands.segments > 1 && scales_columns) return "takes only scales that vary with K";
    const std::string_view reason = layout_refusal(problem, operands);
    return reason.empty() ? size_refusal({}, problem, target, operands) : reason;
  }

  template <class Policy>
  void run(const Policy::Arguments& arguments, bool prefetches, const Launch& launch) const {
    Plan plan = this->plan(launch.target);
    plan.rounding_block = rounding_block;
    if (!prefetches) plan.early_k_blocks = 0;
    launch_kernel(
        problem.a.dtype == DType::kFloat16 ? kernel<Half, Policy>() : kernel<BFloat16, Policy>(),
        launch_shape(plan, problem), launch, {make_params(plan, problem, operands), arguments});
  }

  template <class Element, class Policy>
  [[nodiscard]] auto kernel() const -> void (*)(ParamsFor<Policy>) {
    return narrow_gemm::has_narrow_weights(problem) ? skinny_kernel<Element, 8, true, Policy>
                                                    : skinny_kernel<Element, 16, false, Policy>;
  }
};

/// The workspace holds the choices, the hidden values, and x after any norm that is not fused.
struct Steps {
  explicit Steps(const RoutedMoeProblem& given, std::uintptr_t base = kAlignment)
      : choices(reinterpret_cast<Choice*>(base)), up{given.layer.up}, down{given.layer.down} {
    const GatherProblem& sizes = given.layer.gather;
    const Matrix& x = given.layer.gather.x;
    const int width = down.problem.k;
    Matrix hidden{
        .data = choices + (kMaxTokens * kMaxTopK), .batch = width, .column = 1, .dtype = x.dtype};
    bytes = round_up((sizeof(Choice) * kMaxTokens * kMaxTopK) +
                         (std::size_t{2} * sizes.tokens * sizes.top_k * width),
                     kAlignment);
    for (Step* step : {&up, &down}) {
      GemmProblem& gemm = step->problem;
      if (is_fp8(gemm.a.dtype)) step->rounding_block = gemm.b_block;
      gemm.grouped = false;
      gemm.rows = 1;
    }

    up.problem.batch = sizes.tokens * sizes.top_k;
    up.problem.a = by_batch(x);
    up.problem.out = hidden;
    up.problem.norm = given.norm;
    up.operands = {.a_matrices = sizes.tokens,
                   .b_matrices = sizes.experts,
                   .policy_bytes = ExpertsUp::kSharedBytes};
    if (given.norm.exists() && (up.rounding_block > 0 || !fuses_norm(up.problem))) {
      norm.emplace(given.norm, x, 1, sizes.tokens, up.problem.k, base + bytes);
      bytes += norm->bytes();
      up.problem.a = by_batch(norm->problem().out);
      up.problem.norm = {};
    }

    hidden.batch *= sizes.top_k;
    down.problem.batch = sizes.tokens;
    down.problem.a = hidden;
    down.problem.out = by_batch(given.layer.combine.out);
    down.problem.c = by_batch(given.layer.combine.residual);
    down.problem.beta = 1;
    down.operands = {.a_matrices = sizes.tokens,
                     .b_matrices = sizes.experts,
                     .segments = sizes.top_k,
                     .policy_bytes = ExpertsDown::kSharedBytes};
  }

  Choice* choices;
  std::optional<NormPass> norm;
  Step up, down;
  std::size_t bytes = 0;
};

class FewTokensOperator final : public Operator<RoutedMoeProblem> {
 public:
  FewTokensOperator()
      : Operator(
            {.name = "hopper.few_tokens", .backend = Backend::kHopper, .features = kAllFeatures}) {}

  [[nodiscard]] std::string_view refusal(const RoutedMoeProblem& problem,
                                         const Target& target) const override {
    const GatherProblem& sizes = problem.layer.gather;
    if (sizes.tokens == 0 || sizes.tokens > kMaxTokens || sizes.top_k > kMaxTopK) {
      return "takes at most 16 tokens, with 32 choices each";
    }
    if (sizes.top_k == 0 || problem.route.experts > kMaxExperts ||
        problem.route.groups > kMaxGroups) {
      return "takes 1 to 256 experts, in at most 32 groups";
    }
    const Steps steps(problem);
    const std::string_view reason = steps.up.refusal(target);
    return reason.empty() ? steps.down.refusal(target) : reason;
  }

  [[nodiscard]] double cost(const RoutedMoeProblem& problem, const Target& target) const override {
    constexpr double kRounded = 8;  // What an fp8 layer takes beyond its two reads.
    const Steps steps(problem);
    return (steps.up.rounding_block > 0 ? kRounded : 0) +
           skinny_gemm::cost(steps.up.plan(target), steps.up.problem, target) +
           skinny_gemm::cost(steps.down.plan(target), steps.down.problem, target);
  }

  [[nodiscard]] std::size_t workspace_size(const RoutedMoeProblem& problem,
                                           const Target& /*target*/) const override {
    return kAlignment + Steps(problem).bytes;
  }

  void run(const RoutedMoeProblem& problem, const Launch& launch) const override {
    const RouteProblem& route = problem.route;
    const Steps steps(problem,
                      round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment));
    if (steps.norm) steps.norm->run(launch);
    const GatherProblem& sizes = problem.layer.gather;
    const GivenChoices given{sizes.expert_ids, problem.layer.combine.weights, sizes.top_k,
                             sizes.experts};
    steps.up.run<ExpertsUp>({.given = given,
                             .route = route,
                             .group_size = Divisor(max(route.group_size, 1)),
                             .top_k = Divisor(sizes.top_k),
                             .saved = steps.choices,
                             .weighs = steps.down.rounding_block == 0},
                            /*prefetches=*/false, launch);
    steps.down.run<ExpertsDown>({given, steps.choices}, /*prefetches=*/true, launch);
  }
};

}  // namespace
}  // namespace tilewright::cuda::skinny_gemm

namespace tilewright::cuda {

void add_few_tokens_operator(OperatorList<RoutedMoeProblem>& list) {
  list.push_back(std::make_unique<skinny_gemm::FewTokensOperator>());
}

}  // namespace tilewright::cuda
