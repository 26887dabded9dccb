// The RMS norm before a product or a rounding, as a pass of its own: for operators that do not fuse
// it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/argument.h"
#include "core/operator.h"
#include "ops/rms_norm/problem.h"

namespace tilewright {

/// Checks `norm_weight`, `norm_eps` and `norm_offset`, for the rows of the call's first tensor.
/// `layout` names the weight's dimension for a message.
RowNorm validate_norm(const Call& call, const std::optional<TensorView>& weight, double eps,
                      double offset, const char* layout);

/// Normalises the rows of `x` into a buffer of x's type, whose rows are contiguous and aligned.
class NormPass {
 public:
  static constexpr std::size_t kAlignment = 256;

  /// The buffer starts at `base`, a multiple of kAlignment. Nothing is read or written there yet.
  NormPass(const RowNorm& norm, const Matrix& x, int batch, int rows, int columns,
           std::uintptr_t base);

  [[nodiscard]] double cost(const Target& target) const;
  void run(const Launch& launch) const;

  [[nodiscard]] const RmsNormProblem& problem() const { return problem_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }  ///< A multiple of kAlignment.

 private:
  RmsNormProblem problem_;
  std::size_t bytes_;
};

}  // namespace tilewright
