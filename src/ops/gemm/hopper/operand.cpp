#include "ops/gemm/hopper/operand.h"

#include <array>
#include <utility>

#include "cuda/tensor_map.h"
#include "ops/gemm/repack.h"

namespace tilewright::cuda::hopper_gemm {

Factor::Factor(const Matrix& matrix, int batch, int lines, int depth)
    : matrix_(matrix), batch_(matrix.batch == 0 ? 1 : batch), lines_(lines), depth_(depth) {
  const auto is_contiguous = [](int size, std::int64_t stride) { return size == 1 || stride == 1; };
  const auto is_outer = [&](int size, std::int64_t stride) {
    return size == 1 || (stride > 0 && tma_accepts(bytes(stride)));
  };
  if (reinterpret_cast<std::uintptr_t>(matrix.data) % 16 != 0 || !is_outer(batch_, matrix.batch)) {
    return;
  }
  if (is_contiguous(depth, matrix.column) && is_outer(lines, matrix.row)) {
    layout_ = Layout::kAlongDepth;
  } else if (is_contiguous(lines, matrix.row) && is_outer(depth, matrix.column)) {
    layout_ = Layout::kAlongLines;
  }
}

Factor Factor::a(const GemmProblem& problem) {
  Factor a(problem.a, problem.batch, problem.rows, problem.depth);
  // wgmma cannot transpose fp8, and a group may start at a row that is not aligned.
  if (a.transposed() && (size_of(problem.a.dtype) == 1 || problem.grouped)) {
    a.layout_ = Layout::kUnreadable;
  }
  return a;
}

Factor Factor::b(const GemmProblem& problem) {
  Matrix by_line = problem.b;
  std::swap(by_line.row, by_line.column);
  Factor b(by_line, problem.batch, problem.columns, problem.depth);
  b.in_halves_ = problem.gate.layout == Gate::Layout::kHalves;
  return b;
}

std::int64_t Factor::pitch() const {
  return round_up<std::int64_t>(depth_, bytes(depth_) > 256 ? 128 / bytes(1) : 16 / bytes(1));
}

std::size_t Factor::copy_bytes() const {
  if (layout_ != Layout::kUnreadable) return 0;
  return round_up<std::int64_t>(bytes(pitch()) * lines_ * batch_, 256);
}

Boxing Factor::boxing(int box_lines, int tile_lines) const {
  if (transposed() || in_halves_) return {.box_lines = Divisor(kPiece)};
  if (tile_lines == 0) return {.box_lines = Divisor(box_lines)};
  return {.box_lines = Divisor(box_lines),
          .end = lines_,
          .last_lines = lines_ % tile_lines % box_lines};
}

Source Factor::prepare(const Reading& reading, std::byte* room, const Launch& launch) const {
  Matrix matrix = matrix_;
  if (layout_ == Layout::kUnreadable) {
    matrix = {.data = room,
              .batch = pitch() * lines_,
              .row = pitch(),
              .column = 1,
              .dtype = matrix_.dtype};
    repack(matrix_, matrix, batch_, lines_, depth_, launch);
  }

  const auto describe = [&](int box_lines) {
    std::array<TensorMapAxis, 4> axes{};
    if (transposed()) {
      axes[0] = {.size = depth_, .stride = bytes(matrix.column), .box = kPiece};
    } else if (in_halves_) {
      axes[0] = {.size = lines_ / 2, .stride = bytes(matrix.row), .box = box_lines / 2};
      axes[1] = {.size = 2, .stride = bytes(matrix.row) * (lines_ / 2), .box = 2};
    } else {
      axes[0] = {.size = lines_, .stride = bytes(matrix.row), .box = box_lines};
    }
    axes[2] = {.size = batch_, .stride = bytes(matrix.batch)};
    return make_tensor_map(reinterpret_cast<std::uintptr_t>(matrix.data),
                           transposed() ? lines_ : depth_, axes, /*fetched_bytes=*/128,
                           size_of(matrix.dtype));
  };
  Source source{reading};
  source.line_shift = in_halves_ ? 1 : 0;
  source.transposed = transposed();
  source.batched = batch_ > 1;
  source.map = describe(reading.box_lines.value());
  if (reading.last_lines > 0) source.last_map = describe(reading.last_lines);
  return source;
}

}  // namespace tilewright::cuda::hopper_gemm
