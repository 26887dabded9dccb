// The rounding of a product's output, as a pass of its own: for operators that do not fuse it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/declaration.h"
#include "ops/gemm/problem.h"
#include "ops/quantize/problem.h"

namespace tilewright {

/// A product into a buffer, whose rows are contiguous and aligned, and a pass from there.
struct ProductThenRounding {
  static constexpr std::size_t kAlignment = 256;

  /// The buffer starts at `base`. Operators may look at its alignment, so there is a stand-in.
  explicit ProductThenRounding(const GemmProblem& problem, std::uintptr_t base = kAlignment);

  GemmProblem product;
  QuantizeProblem pass;
  std::size_t bytes;  ///< A multiple of kAlignment.
};

/// Lists the operators that `add` does, under the same names. Given a rounding that they do not
/// fuse, they end with the pass.
void add_with_rounding_pass(OperatorList<GemmProblem>& list, Backends<GemmProblem>::Add add,
                            bool (*fuses)(const GemmProblem&) = nullptr);

}  // namespace tilewright
