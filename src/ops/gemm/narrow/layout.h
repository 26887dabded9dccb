// Narrow weights, of 4 or 8 bits under 16-bit activations, as every GPU kernel holds them in a
// stage of shared memory. docs/kernels/weights.md explains the design.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/host_device.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::narrow_gemm {

/// Each has a mainloop of its own.
enum class Format : std::uint8_t { kInt4, kInt4Zeros, kMxfp4, kNvfp4, kE4M3, kE5M2, kInt8 };

TW_HOST_DEVICE constexpr bool is_packed(Format format) { return format < Format::kE4M3; }
TW_HOST_DEVICE constexpr bool is_int4(Format format) { return format < Format::kMxfp4; }

/// Of one column's codes, over an even number of k.
TW_HOST_DEVICE constexpr int code_bytes(Format format, int k) {
  return is_packed(format) ? k / 2 : k;
}

/// TMA's swizzle for lines of 32, 64 or 128 bytes: eight lines' n-th vectors cover all the banks.
TW_HOST_DEVICE constexpr int swizzled(int line, int byte, int line_bytes) {
  const int offset = (line * line_bytes) + byte;
  return offset ^ ((offset >> 3) & (line_bytes - 16));
}

/// NVFP4's weights are exact in 16 bits only if they stay smaller by this factor.
TW_HOST_DEVICE constexpr float shrinkage(Format format, bool is_half) {
  if (format != Format::kNvfp4) return 1.0F;
  return is_half ? 0x1p7F : 0x1p8F;
}

/// A k-block of a tile's weights: a line of codes for each column, and then, if they are packed,
/// a table of scales and one of zeros. A table has a row for each group in the k-block.
struct Layout {
  Format format = Format::kInt4;
  DType scale_dtype = DType::kFloat32;
  int columns = 0, groups = 0;
  int scales_start = 0, zeros_start = 0;
  int loaded_table_bytes = 0;  ///< Both tables, without their padding.
  int bytes = 0;               ///< A multiple of 1,024, where the swizzle repeats.
};

/// Whether b is packed, or has 8 bits under a 16-bit a.
bool has_narrow_weights(const GemmProblem& problem);
Format format_of(const GemmProblem& problem);
/// Of a column's codes in memory, with any padding.
int column_bytes(const GemmProblem& problem);

/// An empty view, or why a Widener cannot address the problem's block scales.
std::string_view scale_refusal(const GemmProblem& problem);

/// alpha, and the shrinkage() that the epilogue must undo.
float alpha_of(const GemmProblem& problem);

Layout lay_out(const GemmProblem& problem, int columns, int block_k, DType scale_dtype);

/// Whether a table can be copied as it lies, in vectors of 16 bytes.
bool has_aligned_tables(const GemmProblem& problem);

}  // namespace tilewright::cuda::narrow_gemm
