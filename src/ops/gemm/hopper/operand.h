// How TMA gets at a or b: where it lies, or through a copy in the workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/operator.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::hopper_gemm {

/// Either operand, by (batch, mn, k). `mn` is a row of a or a column of b.
class Operand {
 public:
  static Operand a(const GemmProblem& problem);
  static Operand b(const GemmProblem& problem);

  /// TMA can read it in place, with M or N contiguous and not K.
  [[nodiscard]] bool mn_major() const { return layout_ == Layout::kMnMajor; }
  /// Zero unless it must be copied.
  [[nodiscard]] std::size_t copy_bytes() const;

  /// Boxes of `box_mn`, where the layout allows. With a `tile_mn` of 0, none is cut short.
  [[nodiscard]] Boxing boxing(int box_mn, int tile_mn) const;

  /// Launches the copy, if there is one, and describes the result.
  Source prepare(const Reading& reading, std::byte* room, const Launch& launch) const;

 private:
  enum class Layout : std::uint8_t { kKMajor, kMnMajor, kUnreadable };

  Operand(const Matrix& matrix, int batch, int mn, int k);

  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return elements * size_of(matrix_.dtype);
  }
  /// Of the K-major copy. Long rows are padded to cache lines, so that boxes do not straddle those.
  [[nodiscard]] std::int64_t pitch() const;

  Matrix matrix_;
  int batch_, mn_, k_;
  Layout layout_ = Layout::kUnreadable;
  bool in_halves_ = false;  ///< It is b, with all its gates before all its ups.
  int row_bytes_ = 128;     ///< In a stage.
  int gate_run_ = 0;        ///< Then a box takes so many gates, then their ups, and so on.
};

}  // namespace tilewright::cuda::hopper_gemm
