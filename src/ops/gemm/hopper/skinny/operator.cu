// Lists the skinny GEMMs, and launches them.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "ops/gemm/hopper/skinny/one_matrix.cuh"
#include "ops/gemm/hopper/skinny/plan.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

Kernel kernel_for(const GemmProblem& problem, int rows) {
  const bool is_half = problem.a.dtype == DType::kFloat16;
  if (narrow_gemm::has_narrow_weights(problem)) {
    return is_half ? narrow_float16_kernel(rows) : narrow_bfloat16_kernel(rows);
  }
  return is_half ? kernel_with<Half, /*Narrow=*/false>(rows)
                 : kernel_with<BFloat16, /*Narrow=*/false>(rows);
}

/// Such as "hopper.skinny" or "hopper.skinny.n128.split4".
std::string name_of(Shape shape) {
  std::string name = "hopper.skinny";
  if (shape.consumers > 1) name.append(".n").append(std::to_string(shape.columns()));
  if (shape.splits > 1) name.append(".split").append(std::to_string(shape.splits));
  return name;
}

Operands operands_of(const GemmProblem& problem) {
  return {.b_matrices = problem.grouped ? problem.batch : 1};
}

/// What one launch takes. An operator serves any number of rows, though this one is quick only for
/// as many as that.
GemmProblem slice_of(GemmProblem problem, int batch, int first_row) {
  if (problem.grouped) return problem;
  Packing& packing = problem.packing;
  if (problem.packed()) {
    const std::int64_t first = packing.offset(batch, 0, 0);
    packing.scales =
        static_cast<const std::byte*>(packing.scales) + (first * size_of(packing.scale_dtype));
    if (packing.zeros != nullptr) packing.zeros += first;
    if (packing.global_scale != nullptr) packing.global_scale += batch * packing.global_batch;
  }
  if (problem.b_scale.data != nullptr) problem.b_scale.data = problem.b_scale.address(batch, 0, 0);
  for (Matrix* matrix : {&problem.a, &problem.b, &problem.out, &problem.bias, &problem.c}) {
    if (matrix->data == nullptr) continue;
    const std::int64_t offset = matrix->offset(batch, matrix == &problem.b ? 0 : first_row, 0);
    matrix->data = static_cast<std::byte*>(matrix->data) + (offset * size_of(matrix->dtype));
    matrix->batch = 0;
  }
  problem.batch = 1;
  problem.rows = min(problem.rows - first_row, kMaxRows);
  return problem;
}

class SkinnyOperator final : public Operator<GemmProblem> {
 public:
  explicit SkinnyOperator(Shape shape)
      : Operator({.name = name_of(shape),
                  .backend = Backend::kHopper,
                  .tile_rows = kMaxRows,
                  .tile_columns = shape.columns(),
                  .stages = 2,
                  .cluster = shape.splits,
                  .tile_depth = kBlockK,
                  .splits = shape.splits,
                  .features = kAllFeatures}),
        shape_(shape) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (problem.bias.row != 0) return "takes a bias only by column";
    const std::string_view reason = layout_refusal(problem, operands_of(problem));
    if (!reason.empty()) return reason;
    // The last launch may have fewer rows, and so fewer and deeper k-blocks.
    const int last_row = max(problem.rows - 1, 0) / kMaxRows * kMaxRows;
    const std::string_view of_first = size_refusal(shape_, slice_of(problem, 0, 0), target);
    return of_first.empty() ? size_refusal(shape_, slice_of(problem, 0, last_row), target)
                            : of_first;
  }

  /// Other shapes than the usual are left to the tuner.
  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    const GemmProblem slice = slice_of(problem, 0, 0);
    const Operands operands = operands_of(problem);
    const Shape usual = usual_shape(slice, target, operands);
    const double distance = std::abs(std::log2(1.0 * shape_.splits / usual.splits)) +
                            std::abs(std::log2(1.0 * shape_.consumers / usual.consumers));
    const double one = skinny_gemm::cost(make_plan(usual, slice, target, operands), slice, target) *
                       (1 + (0.05 * distance));
    constexpr double kBetweenLaunches = 4;
    const double launches =
        problem.grouped ? 1 : 1.0 * problem.batch * ceil_div(problem.rows, kMaxRows);
    return (launches * one) + ((launches - 1) * kBetweenLaunches);
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    if (problem.grouped) return run_slice(problem, launch);
    for (int batch = 0; batch < problem.batch; ++batch) {
      for (int row = 0; row < problem.rows; row += kMaxRows) {
        run_slice(slice_of(problem, batch, row), launch);
      }
    }
  }

 private:
  void run_slice(const GemmProblem& slice, const Launch& launch) const {
    const Operands operands = operands_of(slice);
    const Plan plan = make_plan(shape_, slice, launch.target, operands);
    launch_kernel(kernel_for(slice, plan.rows), launch_shape(plan, slice), launch,
                  {make_params(plan, slice, operands)});
  }

  Shape shape_;
};

}  // namespace
}  // namespace tilewright::cuda::skinny_gemm

namespace tilewright::cuda {

void add_skinny_operators(OperatorList<GemmProblem>& list) {
  using skinny_gemm::Shape;
  for (int consumers = 1; consumers <= skinny_gemm::kMaxConsumers; consumers *= 2) {
    for (int splits = 1; splits <= skinny_gemm::kMaxSplits; splits *= 2) {
      list.push_back(std::make_unique<skinny_gemm::SkinnyOperator>(
          Shape{.consumers = consumers, .splits = splits}));
    }
  }
}

}  // namespace tilewright::cuda
