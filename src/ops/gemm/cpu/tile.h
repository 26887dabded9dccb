// One thread's unit of a GEMM: a tile of the output, summed over all of K. docs/kernels/cpu.md
// explains the layout.
#pragma once

#include <cstddef>
#include <cstdlib>

#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/problem.h"

namespace tilewright::cpu {

/// A tile's largest extents, and the k-block: how much of K it converts at a time.
struct Tiling {
  int rows, columns, k;
};

inline constexpr int kMaxGemmTileRows = 384;
inline constexpr int kMaxTileColumns = 768;
/// fp32 sums this many products of int8 exactly.
inline constexpr int kMaxTileK = 1024;

struct GemmTile {
  int batch;
  Range rows;
  Range columns;  ///< Of the output.
};

/// Whether K is b's contiguous side, as in a linear layer's weights.
inline bool b_is_k_major(const GemmProblem& problem) {
  return problem.packed() || problem.columns == 1 ||
         (problem.k > 1 && std::abs(problem.b.row) < std::abs(problem.b.column));
}

/// Floats of scratch memory for any tile of the problem: a whole number of cache lines.
std::size_t scratch_floats(const GemmProblem& problem, const Tiling& tiling);

/// An element's result does not depend on how the columns are cut into tiles. Under a gate, a tile
/// has at most half of `tiling.columns`.
void compute(const GemmProblem& problem, const GemmKernels& kernels, const Tiling& tiling,
             const GemmTile& tile, float* scratch);

}  // namespace tilewright::cpu
