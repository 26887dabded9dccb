// Lists the Blackwell GEMMs. Their plans are Hopper's, and so is the cost model that orders them
// until a card has been measured.
#include <memory>

#include "ops/gemm/blackwell/kernel.h"
#include "ops/gemm/hopper/launch.h"
#include "ops/gemm/hopper/shapes.h"
#include "ops/gemm/op.h"

namespace tilewright::cuda {
namespace {

class BlackwellOperator final : public hopper_gemm::PersistentOperator {
 public:
  using PersistentOperator::PersistentOperator;

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (size_of(problem.a.dtype) != 2) return "takes float16 or bfloat16 operands";
    // A pair would pass tiles on by st.async, whose effect the verifier cannot follow.
    if (problem.grouped && shape().cluster > 1) return "takes dense GEMMs";
    return hopper_gemm::refusal(shape(), problem, target);
  }

 private:
  [[nodiscard]] hopper_gemm::Kernel kernel_for(
      const hopper_gemm::Config& /*config*/) const override {
    return blackwell_gemm::kernel();
  }
};

}  // namespace

void add_blackwell_operators(OperatorList<GemmProblem>& list) {
  for (const int rows : {128, 256}) {
    for (const int cluster : {1, 2}) {
      const hopper_gemm::Shape shape{.rows = rows, .cluster = cluster, .tcgen05 = true};
      list.push_back(std::make_unique<BlackwellOperator>(shape));
    }
  }
}

}  // namespace tilewright::cuda
