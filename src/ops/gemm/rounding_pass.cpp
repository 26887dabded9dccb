#include "ops/gemm/rounding_pass.h"

#include <memory>
#include <string_view>
#include <utility>

#include "dispatch/dispatch.h"
#include "ops/quantize/op.h"

namespace tilewright {
namespace {

class WithRoundingPass final : public Operator<GemmProblem> {
 public:
  WithRoundingPass(std::unique_ptr<const Operator> gemm, bool (*fuses)(const GemmProblem&))
      : Operator(gemm->info()), gemm_(std::move(gemm)), fuses_(fuses) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->refusal(problem, target);
    return gemm_->refusal(Steps(problem).product, target);
  }

  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->cost(problem, target);
    const Steps steps(problem);
    return gemm_->cost(steps.product, target) +
           operator_for(steps.pass, target).cost(steps.pass, target);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->workspace_size(problem, target);
    const Steps steps(problem);
    return Steps::kAlignment + steps.bytes +
           max(gemm_->workspace_size(steps.product, target),
               operator_for(steps.pass, target).workspace_size(steps.pass, target));
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    if (!needs_pass(problem)) {
      gemm_->run(problem, launch);
      return;
    }
    const auto base =
        round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), Steps::kAlignment);
    const Steps steps(problem, base);
    Launch rest = launch;
    rest.workspace = reinterpret_cast<void*>(base + steps.bytes);
    gemm_->run(steps.product, rest);
    operator_for(steps.pass, launch.target).run(steps.pass, rest);
  }

 private:
  using Steps = ProductThenRounding;

  static const Operator<QuantizeProblem>& operator_for(const QuantizeProblem& pass,
                                                       const Target& target) {
    const Setting setting{.device = target.sm == 0 ? Device::cpu() : Device::cuda(0),
                          .target = target};
    return Candidates(pass, setting).best();
  }

  [[nodiscard]] bool needs_pass(const GemmProblem& problem) const {
    return problem.rounding.exists() && (fuses_ == nullptr || !fuses_(problem));
  }

  std::unique_ptr<const Operator> gemm_;
  bool (*fuses_)(const GemmProblem&);
};

}  // namespace

ProductThenRounding::ProductThenRounding(const GemmProblem& problem, std::uintptr_t base)
    : product(problem) {
  constexpr int kRowAlignment = 16;  // In bytes: what vector stores and TMA ask of a stride.
  const Rounding& rounding = problem.rounding;
  const int columns = problem.out_columns();
  const auto pitch = round_up<std::int64_t>(columns, kRowAlignment / size_of(rounding.from));
  product.rounding = {};
  product.out = {.data = reinterpret_cast<void*>(base),
                 .row = problem.rows > 1 ? pitch : 0,
                 .column = columns > 1 ? 1 : 0,
                 .dtype = rounding.from};
  pass = {.rows = problem.rows,
          .columns = columns,
          .block_columns = rounding.block,
          .x = product.out,
          .out = problem.out,
          .scale = rounding.scale};
  bytes = round_up<std::size_t>(pitch * problem.rows * size_of(rounding.from), kAlignment);
}

void add_with_rounding_pass(OperatorList<GemmProblem>& list, Backends<GemmProblem>::Add add,
                            bool (*fuses)(const GemmProblem&)) {
  OperatorList<GemmProblem> plain;
  add(plain);
  for (auto& gemm : plain)
    list.push_back(std::make_unique<WithRoundingPass>(std::move(gemm), fuses));
}

}  // namespace tilewright
