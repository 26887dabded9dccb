#include "ops/gemm/narrow/layout.h"

#include <cstdint>
#include <cstdlib>
#include <limits>

namespace tilewright::cuda::narrow_gemm {

bool has_narrow_weights(const GemmProblem& problem) {
  return (features_of(problem) & (kPackedWeights | kWideningWeights)) != 0;
}

Format format_of(const GemmProblem& problem) {
  if (problem.b.dtype == DType::kInt8) return Format::kInt8;
  if (problem.b.dtype == DType::kFloat8E4M3) return Format::kE4M3;
  if (problem.b.dtype == DType::kFloat8E5M2) return Format::kE5M2;
  if (problem.packing.format == WeightFormat::kMxfp4) return Format::kMxfp4;
  if (problem.packing.format == WeightFormat::kNvfp4) return Format::kNvfp4;
  return problem.packing.zeros != nullptr ? Format::kInt4Zeros : Format::kInt4;
}

int column_bytes(const GemmProblem& problem) {
  return problem.packed() ? packed_row_bytes(problem.k) : problem.k * size_of(problem.b.dtype);
}

std::string_view scale_refusal(const GemmProblem& problem) {
  const OperandScale& scale = problem.b_scale;
  const std::int64_t reach = std::abs(scale.mn) * (problem.columns >> scale.mn_shift) * scale.bytes;
  const bool is_far = scale.varies_with_k() && reach > std::numeric_limits<int>::max();
  return is_far ? "needs a row of block scales to lie within 2^31 bytes" : "";
}

float alpha_of(const GemmProblem& problem) {
  if (!problem.packed()) return problem.alpha;
  return problem.alpha * shrinkage(format_of(problem), problem.a.dtype == DType::kFloat16);
}

Layout lay_out(const GemmProblem& problem, int columns, int block_k, DType scale_dtype) {
  constexpr int kTableAlignment = 128;  // TMA's.
  Layout layout{.format = format_of(problem), .scale_dtype = scale_dtype, .columns = columns};
  if (problem.packed()) layout.groups = max(block_k >> problem.packing.group_shift, 1);
  const int scale_bytes = layout.groups * columns * size_of(scale_dtype);
  const int zero_bytes = layout.format == Format::kInt4Zeros ? layout.groups * columns : 0;
  layout.scales_start = columns * code_bytes(layout.format, block_k);
  layout.zeros_start = layout.scales_start + round_up(scale_bytes, kTableAlignment);
  layout.loaded_table_bytes = scale_bytes + zero_bytes;
  layout.bytes = round_up(layout.zeros_start + zero_bytes, 1024);
  return layout;
}

bool has_aligned_tables(const GemmProblem& problem) {
  if (!problem.packed()) return true;
  const Packing& packing = problem.packing;
  const int scale_bytes = size_of(packing.scale_dtype);
  if (packing.format == WeightFormat::kInt4 && scale_bytes != 2 && scale_bytes != 4) return false;
  const int run =
      problem.gate.layout == Gate::Layout::kHalves ? problem.out_columns() : problem.columns;
  const auto is_aligned = [&](const void* table, std::int64_t bytes) {
    return reinterpret_cast<std::uintptr_t>(table) % 16 == 0 && run * bytes % 16 == 0 &&
           packing.scale_group * bytes % 16 == 0 && packing.scale_batch * bytes % 16 == 0;
  };
  return is_aligned(packing.scales, scale_bytes) &&
         (packing.zeros == nullptr || is_aligned(packing.zeros, 1));
}

}  // namespace tilewright::cuda::narrow_gemm
