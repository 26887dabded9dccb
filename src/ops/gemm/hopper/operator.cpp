// Lists the Hopper GEMMs.
#include <memory>

#include "ops/gemm/hopper/kernels.h"
#include "ops/gemm/hopper/launch.h"
#include "ops/gemm/hopper/shapes.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

class HopperOperator final : public PersistentOperator {
 public:
  using PersistentOperator::PersistentOperator;

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    return hopper_gemm::refusal(shape(), problem, target);
  }

 private:
  [[nodiscard]] Kernel kernel_for(const Config& config) const override {
    if (config.narrow_weights) {
      return config.input == Input::kFloat16 ? narrow_float16_kernel() : narrow_bfloat16_kernel();
    }
    if (config.wide) return float8_wide_kernel();
    if (config.integer()) return int8_kernel(config.subtiles);
    if (config.narrow_scales()) return float8_narrow_scales_kernel(config.subtiles);
    if (config.float8()) return float8_kernel(config.subtiles);
    return config.input == Input::kFloat16 ? float16_kernel(config.subtiles)
                                           : bfloat16_kernel(config.subtiles);
  }
};

}  // namespace
}  // namespace tilewright::cuda::hopper_gemm

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<GemmProblem>& list) {
  for (const hopper_gemm::Shape& shape : hopper_gemm::shapes()) {
    if (!shape.wide()) list.push_back(std::make_unique<hopper_gemm::HopperOperator>(shape));
  }
}

void add_hopper_wide_operators(OperatorList<GemmProblem>& list) {
  for (const hopper_gemm::Shape& shape : hopper_gemm::shapes()) {
    if (shape.wide()) list.push_back(std::make_unique<hopper_gemm::HopperOperator>(shape));
  }
}

}  // namespace tilewright::cuda
