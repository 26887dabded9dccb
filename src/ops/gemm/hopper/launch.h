// What the Hopper and Blackwell GEMM operators have in common on the host.
#pragma once

#include <cstddef>

#include "core/operator.h"
#include "ops/gemm/hopper/config.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// An operator that runs the persistent kernel in one shape. A back end adds what it refuses, and
/// which kernel it launches.
class PersistentOperator : public Operator<GemmProblem> {
 public:
  explicit PersistentOperator(const Shape& shape);

  [[nodiscard]] double cost(const GemmProblem& given, const Target& target) const final;
  [[nodiscard]] std::size_t workspace_size(const GemmProblem& given,
                                           const Target& target) const final;
  void run(const GemmProblem& given, const Launch& launch) const final;

 protected:
  [[nodiscard]] const Shape& shape() const { return shape_; }

 private:
  [[nodiscard]] virtual Kernel kernel_for(const Config& config) const = 0;

  Shape shape_;
};

}  // namespace tilewright::cuda::hopper_gemm
