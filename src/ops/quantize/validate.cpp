// The rules for the arguments of quantize.
#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/argument.h"
#include "core/reject.h"
#include "ops/quantize/op.h"

namespace tilewright {
namespace {

/// Kernels walk along rows, so a problem whose columns are contiguous is transposed.
QuantizeProblem in_memory_order(QuantizeProblem problem) {
  if (problem.norm.exists() || problem.x.row != 1 || problem.x.column == 1) return problem;
  std::swap(problem.rows, problem.columns);
  std::swap(problem.block_rows, problem.block_columns);
  for (Matrix* matrix : {&problem.x, &problem.out, &problem.scale}) {
    std::swap(matrix->row, matrix->column);
  }
  return problem;
}

}  // namespace

QuantizeProblem validate(const QuantizeArguments& arguments, Purpose purpose) {
  Call call("x", arguments.x, purpose);
  const Argument& x = call.first();
  const Argument out = call.output("out", arguments.out);
  const Argument scale = call.output("scale", arguments.scale);
  if (x.rank() != 2 && x.rank() != 3) {
    reject("x has shape ", shape_of(x.view()), ", but must be [R,C] or [L,R,C]");
  }
  x.require_type(kComputeTypes);
  out.require_type(kFloat8Types, " (dtype sets it)");
  out.require_shape_of(x);

  const auto side = [&](std::int64_t asked, int extent) {
    if (asked == QuantizeArguments::kWhole || (asked == kSmallScaleBlock && extent <= asked))
      return std::max(extent, 1);
    if (asked != 1 && asked != kSmallScaleBlock && asked != kScaleBlock) {
      reject("block is (", arguments.block_rows, ", ", arguments.block_columns,
             "), but each side must be 1, 32, 128, or -1 for all of that dimension");
    }
    return static_cast<int>(asked);
  };
  const QuantizeProblem problem{
      .batch = x.size_from_end(2),
      .rows = x.size_from_end(1),
      .columns = x.size_from_end(0),
      .block_rows = side(arguments.block_rows, x.size_from_end(1)),
      .block_columns = side(arguments.block_columns, x.size_from_end(0)),
      .x = x.matrix(),
      .out = out.matrix(),
      .scale = scale.matrix(),
      .norm = validate_norm(call, arguments.norm_weight, arguments.norm_eps, arguments.norm_offset,
                            "[C]")};
  const int down = ceil_div(problem.rows, problem.block_rows);
  const int across = ceil_div(problem.columns, problem.block_columns);
  if (x.rank() == 3) {
    scale.require_shape({problem.batch, down, across}, "[L,blocks of R,blocks of C]");
  } else {
    scale.require_shape({down, across}, "[blocks of R,blocks of C]");
  }
  scale.require_type(std::array{DType::kFloat32});
  return in_memory_order(problem);
}

}  // namespace tilewright
