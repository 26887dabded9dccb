// Packed 4-bit weights in the CPU's main loop: how a tile reads a and b when b is packed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/indices.h"
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/problem.h"

namespace tilewright::cpu {

/// A vector of words gives eight vectors of weights, one from each nibble. Rather than put those in
/// the order of k, which would cost more than the products, we put a in their order. That also
/// applies any activation order, for nothing.
class PackedReader {
 public:
  /// A k-block is padded to a multiple of this.
  static constexpr int kStep = kWordCodes * kMaxLanes;

  /// For k-blocks of at most `depth`, a multiple of kStep. It is a whole number of cache lines.
  static std::size_t scratch_floats(const GemmProblem& problem, int depth);

  /// Reads one k-block, which starts at a multiple of kStep.
  PackedReader(const GemmProblem& problem, const GemmKernels& kernels, int batch, Range k_block,
               float* scratch);

  [[nodiscard]] Slice convert_a(Range rows, float* to, std::int64_t stride) const;

  /// acc += a b, for some of b's columns. `widened` has room for kDotColumns of a's rows.
  void add_dots(const Slice& a, Range columns, float* widened, float* acc, int stride) const;

 private:
  /// Converts the scales and zeros of at most kPackedPanel columns.
  [[nodiscard]] PackedSlice panel_of(Range columns) const;

  const GemmProblem& problem_;
  const GemmKernels& kernels_;
  int batch_;
  Range k_block_;
  int depth_;                   ///< The k-block's, padded.
  int groups_;                  ///< Likewise.
  std::int32_t* columns_of_a_;  ///< For each place in the lanes' order; -1 for padding.
  float *gathered_, *scales_, *zeros_;
};

}  // namespace tilewright::cpu
