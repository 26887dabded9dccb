// Lists the skinny GEMMs, and launches them.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "ops/gemm/hopper/skinny/kernel.cuh"
#include "ops/gemm/hopper/skinny/plan.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

/// The Policy of a plain GEMM, which has nothing to choose.
struct OneMatrix {
  struct Arguments {};

  TW_DEVICE OneMatrix(const Arguments& /*arguments*/, const Tile& /*tile*/) {}

  static TW_DEVICE void choose() {}
  static TW_DEVICE void wait_for_choice() {}
  static TW_DEVICE int matrix_of_a() { return 0; }
  static TW_DEVICE int matrix_of_b(int /*segment*/) { return 0; }
  static TW_DEVICE int guess_matrix_of_b(int /*segment*/) { return 0; }
  static TW_DEVICE float bias_weight(int /*segment*/) { return 1.0F; }
  static TW_DEVICE float output_weight() { return 1.0F; }
};

template <class Element>
auto kernel_for(int rows) {
  if (padded_rows(rows) == 16) return skinny_kernel<Element, 16, OneMatrix>;
  return padded_rows(rows) == 32 ? skinny_kernel<Element, 32, OneMatrix>
                                 : skinny_kernel<Element, kMaxRows, OneMatrix>;
}

/// What one launch takes. An operator serves any number of rows, though this one is quick only for
/// as many as that.
GemmProblem slice_of(GemmProblem problem, int batch, int first_row) {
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
  explicit SkinnyOperator(int splits)
      : Operator(
            {.name = splits == 1 ? "hopper.skinny" : "hopper.skinny.split" + std::to_string(splits),
             .backend = Backend::kHopper,
             .tile_rows = kMaxRows,
             .tile_columns = kTileColumns,
             .stages = 2,
             .cluster = splits,
             .tile_depth = kBlockK,
             .splits = splits}) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (problem.grouped) return "takes dense GEMMs";
    if (problem.bias.row != 0) return "takes a bias only by column";
    const std::string_view reason = layout_refusal(problem);
    return reason.empty() ? size_refusal(info().splits, slice_of(problem, 0, 0), target) : reason;
  }

  /// Other splits than the usual are left to the tuner.
  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    const GemmProblem slice = slice_of(problem, 0, 0);
    const int usual = usual_splits(slice, target);
    const double one = skinny_gemm::cost(make_plan(usual, slice, target), slice, target) *
                       (1 + (0.05 * std::abs(std::log2(1.0 * info().splits / usual))));
    constexpr double kBetweenLaunches = 4;
    const double launches = 1.0 * problem.batch * ceil_div(problem.rows, kMaxRows);
    return (launches * one) + ((launches - 1) * kBetweenLaunches);
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    for (int batch = 0; batch < problem.batch; ++batch) {
      for (int row = 0; row < problem.rows; row += kMaxRows) {
        const GemmProblem slice = slice_of(problem, batch, row);
        const Plan plan = make_plan(info().splits, slice, launch.target);
        launch_kernel(slice.a.dtype == DType::kFloat16 ? kernel_for<Half>(slice.rows)
                                                       : kernel_for<BFloat16>(slice.rows),
                      launch_shape(plan), launch, {make_params(plan, slice)});
      }
    }
  }
};

}  // namespace
}  // namespace tilewright::cuda::skinny_gemm

namespace tilewright::cuda {

void add_skinny_operators(OperatorList<GemmProblem>& list) {
  for (int splits = 1; splits <= skinny_gemm::kMaxSplits; splits *= 2) {
    list.push_back(std::make_unique<skinny_gemm::SkinnyOperator>(splits));
  }
}

}  // namespace tilewright::cuda
