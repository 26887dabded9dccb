// Lists the skinny GEMMs, and launches them.
#include <memory>
#include <string>

#include "cuda/knob.h"
#include "ops/gemm/hopper/skinny/kernel.cuh"
#include "ops/gemm/hopper/skinny/plan.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::skinny_gemm {
namespace {

/// The Policy of a plain GEMM, which has nothing to choose.
struct OneMatrix {
  struct Arguments {};

  explicit TW_DEVICE OneMatrix(const Arguments& /*arguments*/) {}

  static TW_DEVICE void prepare() {}
  static TW_DEVICE void wait_until_prepared() {}
  static TW_DEVICE int matrix_of_a(int /*batch*/) { return 0; }
  static TW_DEVICE int matrix_of_b(int /*batch*/, int /*segment*/) { return 0; }
  static TW_DEVICE int guess_matrix_of_b(int /*batch*/, int /*segment*/) { return 0; }
  static TW_DEVICE float bias_weight(int /*batch*/, int /*segment*/) { return 1.0F; }
  static TW_DEVICE float output_weight(int /*batch*/) { return 1.0F; }
};

template <class Element, int Subtiles>
auto kernel_for(int rows) {
  if (rows <= 16) return skinny_kernel<Element, 16, Subtiles, OneMatrix>;
  if (rows <= 32) return skinny_kernel<Element, 32, Subtiles, OneMatrix>;
  return skinny_kernel<Element, kMaxRows, Subtiles, OneMatrix>;
}

template <class Element>
auto kernel_for(const Shape& shape, int rows) {
  return shape.subtiles == 1 ? kernel_for<Element, 1>(rows) : kernel_for<Element, 2>(rows);
}

/// Such as "hopper.skinny.n64" or "hopper.skinny.n128.split4".
std::string name_of(const Shape& shape) {
  std::string name = "hopper.skinny.n" + std::to_string(shape.subtiles * kSubtile);
  if (shape.splits > 1) name.append(".split").append(std::to_string(shape.splits));
  return name;
}

class SkinnyOperator final : public Operator<GemmProblem> {
 public:
  explicit SkinnyOperator(const Shape& shape)
      : Operator({.name = name_of(shape),
                  .backend = Backend::kHopper,
                  .tile_rows = kMaxRows,
                  .tile_columns = shape.subtiles * kSubtile,
                  .stages = 4,
                  .cluster = shape.splits,
                  .tile_depth = shape.block_k(),
                  .splits = shape.splits}),
        shape_(shape) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (problem.grouped || problem.batch > 1 || problem.rows > kMaxRows) {
      return "takes one dense GEMM of at most 64 rows";
    }
    if (problem.bias.row != 0) return "takes a bias only by column";
    if (const auto reason = layout_refusal(problem); !reason.empty()) return reason;
    if (target.processors < shape_.splits) return "needs an SM for each split";
    return has_work_for(shape_, problem) ? "" : "has too many splits for these sizes";
  }

  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    return skinny_gemm::cost(make_plan(shape_, problem, target), problem, target);
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    const Plan plan = make_plan(shape_, problem, launch.target);
    launch_kernel(problem.a.dtype == DType::kFloat16 ? kernel_for<Half>(shape_, problem.rows)
                                                     : kernel_for<BFloat16>(shape_, problem.rows),
                  launch_shape(plan), launch, {make_params(plan, problem)});
  }

 private:
  Shape shape_;
};

}  // namespace
}  // namespace tilewright::cuda::skinny_gemm

namespace tilewright::cuda {

void add_skinny_operators(OperatorList<GemmProblem>& list) {
  for (const skinny_gemm::Shape& shape : skinny_gemm::kShapes) {
    list.push_back(std::make_unique<skinny_gemm::SkinnyOperator>(shape));
  }
}

}  // namespace tilewright::cuda
