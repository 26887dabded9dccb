#include "ops/moe/hopper/fused/plan.h"

#include <cstdint>
#include <limits>

#include "core/argument.h"
#include "cuda/tensor_map.h"

namespace tilewright::cuda::fused_moe {
namespace {

constexpr int kRunRows = 32;  ///< A gatherer copies runs of so many.

bool has_aligned_rows(const Matrix& matrix, std::int64_t pitch, std::int64_t step) {
  const int bytes = size_of(matrix.dtype);
  return step == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         tma_accepts(pitch * bytes) && tma_accepts(matrix.batch * bytes);
}

gemm_schedule::Tiling tiling_of(const GemmProblem& product, int rows) {
  constexpr int kRasterHeight = 16;
  const int columns = product.gated() ? kSlabColumns : kSlabs * kSlabColumns;
  const int column_tiles = ceil_div(product.out_columns(), columns);
  return {.most_rows = Divisor(rows),
          .row_step = kRowStep,
          .columns = columns,
          .column_tiles = column_tiles,
          .raster_height = kRasterHeight,
          .raster_tiles = Divisor(kRasterHeight * column_tiles),
          .k_blocks = ceil_div(product.k, kStageRowBytes / size_of(product.a.dtype))};
}

}  // namespace

std::string_view refusal(const MoeProblem& problem) {
  const GatherProblem& sizes = problem.gather;
  const Matrix& x = sizes.x;
  const bool float8 = is_fp8(problem.up.a.dtype);
  if (size_of(x.dtype) != 2 || problem.combine.out.dtype != x.dtype) {
    return "takes float16 or bfloat16, for both the tokens and the output";
  }
  if (sizes.top_k == 0 || sizes.top_k > kMaxTopK || sizes.experts > kMaxExperts) {
    return "takes 1 to 32 choices among at most 1,024 experts";
  }
  if (float8 && problem.up.gate.layout != Gate::Layout::kHalves)
    return "takes no interleaved fp8 gates";
  for (const GemmProblem* product : {&problem.up, &problem.down}) {
    const Matrix& b = product->b;
    if (features_of(*product) != 0 || b.dtype != product->a.dtype) {
      return "takes weights of the tokens' type, or e4m3 in blocks of 128";
    }
    if (product->k == 0 || product->k % (float8 ? kScaleBlock : 8) != 0) {
      return "needs sizes that are multiples of 8, or under fp8 of 128";
    }
    if (!has_aligned_rows(b, b.column, b.row) || b.column == 0 ||
        (b.batch == 0 && sizes.experts > 1)) {
      return "needs aligned weights with K contiguous";
    }
  }
  if (!has_aligned_rows(x, x.row, x.column) || x.row > std::numeric_limits<int>::max() / 2) {
    return "needs aligned tokens";
  }
  const std::int64_t across = ceil_div(sizes.hidden + problem.down.k, kSlabColumns) + 1;
  const std::int64_t spans = std::int64_t{sizes.tokens} * ceil_div(sizes.hidden, kSlabColumns);
  const std::int64_t row_tiles = (problem.up.rows / kRunRows) + sizes.experts;
  return max(row_tiles * across, spans) > 1 << 30 ? "takes at most 2^30 tiles" : "";
}

Plan make_plan(const MoeProblem& problem, const Target& target) {
  const GatherProblem& sizes = problem.gather;
  const bool float8 = is_fp8(problem.up.a.dtype);
  // Routing is uneven, and a popular expert's second tile would read its weights again.
  const int rows = clamp(round_up(sizes.tokens, kRunRows), kRunRows, most_rows(float8));
  const int run_tokens = max(ceil_div(sizes.tokens, target.processors), 2);
  Plan plan{.tilings = {tiling_of(problem.up, rows), tiling_of(problem.down, rows)},
            .shared = {.stages = kMaxStages,
                       .stage_bytes = (kSlabs * kSlabBytes) + (rows * kStageRowBytes),
                       .factor_bytes = float8 ? 4 * rows : 0,
                       .table_size = sizes.experts + 1},
            .workers = target.processors,
            // Memory is quicker with longer runs, while L2 has room to keep their second halves.
            .fetched_bytes = problem.up.rows <= 32 * sizes.experts ? 256 : 128,
            .run_tokens = run_tokens,
            .runs = ceil_div(sizes.tokens, run_tokens)};
  while (plan.shared.bytes() > target.shared_memory) --plan.shared.stages;
  return plan;
}

}  // namespace tilewright::cuda::fused_moe
