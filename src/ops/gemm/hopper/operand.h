// How TMA gets at a or b: where it lies, or through a copy in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/operator.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// Either operand, by (batch, line, depth).
class Factor {
 public:
  static Factor a(const GemmProblem& problem);
  static Factor b(const GemmProblem& problem);

  /// TMA can read it, with lines contiguous and not K.
  [[nodiscard]] bool transposed() const { return layout_ == Layout::kAlongLines; }
  /// Zero unless it must be copied.
  [[nodiscard]] std::size_t copy_bytes() const;

  /// For boxes of so many lines, where the layout allows. `tile_lines` is 0 if tiles may start at
  /// any line.
  [[nodiscard]] Boxing boxing(int box_lines, int tile_lines) const;

  /// Launches the copy, if there is one, and describes the result.
  Source prepare(const Reading& reading, std::byte* room, const Launch& launch) const;

 private:
  enum class Layout : std::uint8_t { kAlongDepth, kAlongLines, kUnreadable };

  Factor(const Matrix& matrix, int batch, int lines, int depth);

  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return elements * size_of(matrix_.dtype);
  }
  /// Of the copy. Long lines are padded to cache lines, so that boxes do not straddle those.
  [[nodiscard]] std::int64_t pitch() const;

  Matrix matrix_;
  int batch_, lines_, depth_;
  Layout layout_ = Layout::kUnreadable;
  bool in_halves_ = false;
};

}  // namespace tilewright::cuda::hopper_gemm
