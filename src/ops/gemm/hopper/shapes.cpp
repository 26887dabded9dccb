#include "ops/gemm/hopper/shapes.h"

#include <cstdint>
#include <cstdlib>
#include <limits>
#include <utility>

#include "core/argument.h"
#include "cuda/tensor_map.h"
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/op.h"
#include "ops/gemm/scales.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

Input input_of(const GemmProblem& problem) {
  if (problem.a.dtype == DType::kInt8) return Input::kInt8;
  if (problem.a.dtype == DType::kFloat16) return Input::kFloat16;
  if (!is_fp8(problem.a.dtype)) return Input::kBFloat16;
  const auto is_narrow = [](const OperandScale& s) { return s.varies_with_k() && s.bytes < 4; };
  const bool narrow = is_narrow(problem.a_scale) || is_narrow(problem.b_scale);
  return narrow ? Input::kFloat8NarrowScales : Input::kFloat8;
}

std::string_view narrow_refusal(const Shape& shape, const GemmProblem& problem) {
  if (shape.small() || shape.tall() || shape.swap_ab || shape.consumers() == 1) {
    return "takes no narrow weights";
  }
  if (problem.packing.global_scale != nullptr && problem.b_scale.data != nullptr) {
    return "takes a global scale or a b_scale, but not both";
  }
  return narrow_gemm::hopper_refusal(problem);
}

std::string_view wide_refusal(const GemmProblem& problem) {
  const bool is_e4m3 =
      problem.a.dtype == DType::kFloat8E4M3 && problem.b.dtype == DType::kFloat8E4M3;
  if (!is_e4m3 || input_of(problem) != Input::kFloat8) {
    return "takes e4m3 operands, and block scales only in float32";
  }
  if (problem.rounding.exists() || has_tma_output(problem)) return {};
  return "needs aligned 16-bit rows in the output, or a gate whose output it rounds";
}

bool can_gather(const GemmProblem& problem) {
  const int bytes = size_of(problem.a.dtype);
  const std::int64_t most = std::numeric_limits<int>::max() / bytes;
  return problem.a.column == 1 && Operand::a(problem).copy_bytes() == 0 && problem.k <= most &&
         problem.a.row <= most && tma_accepts(problem.k * bytes);
}

}  // namespace

std::vector<Shape> shapes() {
  std::vector<Shape> all;
  for (const int splits : {1, 2, 4, 8}) {
    for (const int rows : {64, 128, 192, 256}) {
      for (const int columns : {128, 64}) {
        if (rows > 128 && (columns == 64 || splits > 4)) continue;  // These never win.
        for (const int cluster : {1, 2}) {
          all.push_back({.rows = rows, .columns = columns, .cluster = cluster, .splits = splits});
        }
      }
    }
  }
  all.push_back({.rows = 320, .cluster = 2});  // Too tall for one TMA box, so a pair loads it.
  for (const int rows : {64, 128, 192, 256}) {
    all.push_back({.rows = rows, .cluster = 2, .swap_ab = true});
  }
  for (const int splits : {1, 2, 4}) all.push_back({.rows = 128, .columns = 256, .splits = splits});
  return all;
}

GemmProblem as_computed(const Shape& shape, GemmProblem problem) {
  if (problem.packed()) {  // What NVFP4's mainloop leaves out is the epilogue's.
    const Packing& packing = problem.packing;
    problem.alpha = narrow_gemm::alpha_of(problem);
    if (packing.global_scale != nullptr) {
      problem.b_scale = {.data = packing.global_scale,
                         .batch = packing.global_batch,
                         .mn = packing.global_by_column ? 1 : 0};
    }
  }
  if (!shape.swap_ab) return problem;
  std::swap(problem.rows, problem.columns);
  std::swap(problem.a, problem.b);
  std::swap(problem.a_scale, problem.b_scale);
  for (Matrix* matrix : {&problem.a, &problem.b, &problem.out, &problem.bias, &problem.c}) {
    std::swap(matrix->row, matrix->column);
  }
  return problem;
}

bool has_aligned_output(const GemmProblem& problem) {
  const Matrix& out = problem.out;
  const int bytes = size_of(out.dtype);
  return out.column == 1 && reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0 &&
         tma_accepts(out.row * bytes) && tma_accepts(out.batch * bytes);
}

bool has_tma_output(const GemmProblem& problem) {
  return has_aligned_output(problem) && size_of(problem.out.dtype) == 2 &&
         problem.columns % 8 == 0 && !problem.gated();
}

bool gates_in_registers(const GemmProblem& problem) {
  return problem.gate.layout == Gate::Layout::kHalves && problem.a.dtype != DType::kInt8 &&
         size_of(problem.out.dtype) == 2 && has_aligned_output(problem) &&
         problem.columns % kSubtile == 0;
}

bool fuses_rounding(const GemmProblem& problem) {
  return problem.gate.layout == Gate::Layout::kHalves && problem.rounding.block == kScaleBlock &&
         has_aligned_output(problem) && problem.out_columns() % kScaleBlock == 0;
}

Config config_for(const Shape& shape, const GemmProblem& problem) {
  return {.input = input_of(problem),
          .subtiles = shape.small()  ? 1
                      : shape.tall() ? 5
                                     : 4,
          .narrow_weights = narrow_gemm::has_narrow_weights(problem),
          .wide = shape.wide()};
}

std::string_view refusal(const Shape& shape, const GemmProblem& problem, const Target& target) {
  const bool float8 = is_fp8(problem.a.dtype);
  const bool bytes = size_of(problem.a.dtype) == 1;
  if (problem.a.dtype == DType::kFloat32) return "takes float16, bfloat16, float8 or int8 operands";
  if (problem.k == 0) return "needs K above 0";
  if (float8 && features_of(problem) != 0) return "takes scale blocks of 32 only to bfloat16";
  if (narrow_gemm::has_narrow_weights(problem)) {
    const std::string_view reason = narrow_refusal(shape, problem);
    if (!reason.empty()) return reason;
  }
  if (shape.swap_ab && (bytes || problem.grouped || !has_tma_output(problem))) {
    return "takes dense 16-bit GEMMs whose output has aligned 16-bit rows";
  }
  const bool halves = problem.gate.layout == Gate::Layout::kHalves;
  if (shape.tcgen05 && halves && Operand::b(problem).mn_major()) {
    return "needs gated weights to be interleaved, or to have K contiguous";
  }
  if (shape.wide() && !wide_refusal(problem).empty()) return wide_refusal(problem);
  if (problem.a_rows != nullptr && (shape.rows > 4 * kGatheredRows || !can_gather(problem))) {
    return "gathers only aligned rows, up to 128 for a tile";
  }
  if (halves && float8 && problem.b_scale.varies_with_k() &&
      problem.out_columns() % kSubtile != 0) {
    return "needs block-scaled gates to come in multiples of 64";
  }
  for (const OperandScale& scale : {problem.a_scale, problem.b_scale}) {
    const std::int64_t reach = (std::abs(scale.mn) * (scale.mn_shift == 0 ? shape.rows : 0)) +
                               (std::abs(scale.k) * scale_blocks(problem.k));
    if (scale.varies_with_k() && reach > std::numeric_limits<int>::max()) {
      return "needs a tile's scales to lie within 2^31 elements";
    }
  }
  if (problem.grouped && shape.splits > 1) return "does not split the K of groups";
  if (float8 && shape.rows > kSubtile && shape.consumers() == 1) return "is too narrow for float8";
  if (shape.tall() && (bytes || problem.grouped)) return "takes dense 16-bit GEMMs";
  if (target.processors < shape.cluster) return "needs two SMs";

  constexpr std::int64_t kMost = 1 << 30;
  const int rows = shape.swap_ab ? problem.columns : problem.rows;
  const int columns = shape.swap_ab ? problem.rows : problem.columns;
  const std::int64_t row_tiles = ceil_div<std::int64_t>(rows, shape.rows - kSubtile + kWarpRows);
  const std::int64_t all_row_tiles =
      problem.grouped ? row_tiles + problem.batch : row_tiles * problem.batch;
  if (all_row_tiles > kMost / ceil_div(columns, shape.columns)) {
    return "takes at most 2^30 tiles";
  }
  return {};
}

}  // namespace tilewright::cuda::hopper_gemm
