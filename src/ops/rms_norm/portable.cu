// RMS norm on any GPU.
#include <memory>

#include "cuda/tile/row_walk.cuh"
#include "ops/rms_norm/op.h"
#include "ops/rms_norm/row_part.cuh"

namespace tilewright::cuda {
namespace {

using norm::NormParams;

template <class Element, bool Aligned>
__global__ void __launch_bounds__(norm::kMostThreads)
    rms_norm_kernel(const __grid_constant__ NormParams params) {
  const norm::RowPart<Element, Aligned> part(params);
  part.prefetch_weights();
  pdl_prologue();
  part.normalise();
}

template <class Element>
auto kernel_for(const RmsNormProblem& problem) {
  return norm::is_aligned(problem) ? rms_norm_kernel<Element, true>
                                   : rms_norm_kernel<Element, false>;
}

class RmsNormOperator final : public RowOperator<RmsNormProblem> {
 public:
  RmsNormOperator() : RowOperator({.name = "portable.rms_norm", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const RmsNormProblem& problem,
                            const Target& /*target*/) const override {
    const int passes = problem.residual.data != nullptr ? 4 : 2;
    return microseconds_to_move(1.0 * passes * problem.batch * problem.rows * problem.columns *
                                size_of(problem.x.dtype));
  }

  void run(const RmsNormProblem& problem, const Launch& launch) const override {
    const NormParams params(problem);
    auto* kernel = kernel_for<float>(problem);
    if (problem.x.dtype == DType::kFloat16) kernel = kernel_for<Half>(problem);
    if (problem.x.dtype == DType::kBFloat16) kernel = kernel_for<BFloat16>(problem);
    launch_with_pdl(kernel, params.shape(), launch, params);
  }
};

}  // namespace

void add_portable_operators(OperatorList<RmsNormProblem>& list) {
  list.push_back(std::make_unique<RmsNormOperator>());
}

}  // namespace tilewright::cuda
