#include "ops/gemm/norm.h"

#include <memory>
#include <string_view>
#include <utility>

#include "core/reject.h"
#include "dispatch/dispatch.h"
#include "ops/rms_norm/op.h"

namespace tilewright {
namespace {

/// A GEMM with a norm, as that pass and then a GEMM with none.
struct NormSteps {
  /// Operators may look at alignment, so until there is a workspace `base` stands in for one.
  explicit NormSteps(const GemmProblem& problem, std::uintptr_t base = NormPass::kAlignment)
      : pass(problem.norm, problem.a, problem.a.batch == 0 ? 1 : problem.batch, problem.rows,
             problem.k, base),
        product(problem) {
    product.a = pass.problem().out;
    product.norm = {};
  }

  NormPass pass;
  GemmProblem product;
};

const Operator<RmsNormProblem>& operator_for(const NormPass& pass, const Target& target) {
  const Setting setting{.device = target.sm == 0 ? Device::cpu() : Device::cuda(0),
                        .target = target};
  return Candidates(pass.problem(), setting).best();
}

class WithNormPass final : public Operator<GemmProblem> {
 public:
  WithNormPass(std::unique_ptr<const Operator> gemm, FusesNorm fuses)
      : Operator(gemm->info()), gemm_(std::move(gemm)), fuses_(fuses) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->refusal(problem, target);
    return gemm_->refusal(NormSteps(problem).product, target);
  }

  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->cost(problem, target);
    const NormSteps steps(problem);
    return operator_for(steps.pass, target).cost(steps.pass.problem(), target) +
           gemm_->cost(steps.product, target);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->workspace_size(problem, target);
    const NormSteps steps(problem);
    return NormPass::kAlignment + steps.pass.bytes() + gemm_->workspace_size(steps.product, target);
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    if (!needs_pass(problem)) {
      gemm_->run(problem, launch);
      return;
    }
    const auto base =
        round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), NormPass::kAlignment);
    const NormSteps steps(problem, base);
    Launch rest = launch;
    rest.workspace = reinterpret_cast<void*>(base + steps.pass.bytes());
    steps.pass.run(rest);
    gemm_->run(steps.product, rest);
  }

 private:
  [[nodiscard]] bool needs_pass(const GemmProblem& problem) const {
    return problem.norm.exists() && (fuses_ == nullptr || !fuses_(problem));
  }

  std::unique_ptr<const Operator> gemm_;
  FusesNorm fuses_;
};

}  // namespace

RowNorm validate_norm(const Call& call, const std::optional<TensorView>& weight, double eps,
                      double offset, const char* layout) {
  RowNorm norm{.eps = finite_float("norm_eps", eps),
               .weight_offset = finite_float("norm_offset", offset)};
  if (eps < 0) reject("norm_eps is ", eps, ", but must not be negative");
  if (!weight) {
    if (offset != 0)
      reject("norm_offset is ", offset, ", but must be 0 unless norm_weight is given");
    return {};
  }
  const Argument& x = call.first();
  x.require_type(kComputeTypes, ", as norm_weight is given");
  if (std::int64_t{x.size_from_end(2)} * x.size_from_end(1) > kMaxLength) {
    reject(x.name(), " has shape ", shape_of(x.view()), ", but must have at most ", kMaxLength,
           " rows, as norm_weight is given");
  }
  const Argument tensor = call.input("norm_weight", *weight);
  tensor.require_shape({x.size_from_end(0)}, layout);
  tensor.require_type(kComputeTypes);
  if (x.size_from_end(0) == 0) return {};
  norm.weight = tensor.matrix();
  return norm;
}

NormPass::NormPass(const RowNorm& norm, const Matrix& x, int batch, int rows, int columns,
                   std::uintptr_t base) {
  constexpr int kRowAlignment = 16;  // In bytes: what vector loads and TMA ask of a stride.
  const auto pitch = round_up<std::int64_t>(columns, kRowAlignment / size_of(x.dtype));
  problem_ = {.batch = batch,
              .rows = rows,
              .columns = columns,
              .x = x,
              .out = {.data = reinterpret_cast<void*>(base),
                      .batch = batch > 1 ? pitch * rows : 0,
                      .row = rows > 1 ? pitch : 0,
                      .column = columns > 1 ? 1 : 0,
                      .dtype = x.dtype},
              .weight = norm.weight,
              .eps = norm.eps,
              .weight_offset = norm.weight_offset};
  bytes_ = round_up<std::size_t>(pitch * rows * batch * size_of(x.dtype), kAlignment);
}

void NormPass::run(const Launch& launch) const {
  operator_for(*this, launch.target).run(problem_, launch);
}

void add_with_norm_pass(OperatorList<GemmProblem>& list, Backends<GemmProblem>::Add add,
                        FusesNorm fuses) {
  OperatorList<GemmProblem> plain;
  add(plain);
  for (auto& gemm : plain) list.push_back(std::make_unique<WithNormPass>(std::move(gemm), fuses));
}

}  // namespace tilewright
