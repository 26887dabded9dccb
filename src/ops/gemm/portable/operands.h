// Brings a and b into a form that cp.async can read: contiguous runs that start and end at
// multiples of 16 bytes. An operand that is not in that form is copied to the workspace.
#pragma once

#include <cstddef>

#include "core/operator.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::portable_gemm {

class Operands {
 public:
  explicit Operands(const GemmProblem& problem);

  [[nodiscard]] bool b_k_major() const { return b_k_major_; }
  [[nodiscard]] std::size_t workspace_size() const;

  /// Starts any copies, and returns the problem that reads them.
  [[nodiscard]] GemmProblem prepare(const Launch& launch) const;

 private:
  /// a or b, transposed if need be so that the kernel reads it along its rows.
  struct Operand {
    Matrix matrix;
    int batch = 0, rows = 0, columns = 0;

    [[nodiscard]] bool is_readable() const;
    [[nodiscard]] std::size_t copy_size() const;
    [[nodiscard]] Matrix readable(std::byte* spare, const Launch& launch) const;
  };

  const GemmProblem& problem_;
  bool b_k_major_;
  Operand a_, b_;
};

}  // namespace tilewright::cuda::portable_gemm
