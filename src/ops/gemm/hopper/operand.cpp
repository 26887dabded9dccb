#include "ops/gemm/hopper/operand.h"

#include <array>
#include <utility>

#include "core/argument.h"
#include "cuda/tensor_map.h"
#include "ops/gemm/hopper/shapes.h"
#include "ops/gemm/repack.h"

namespace tilewright::cuda::hopper_gemm {

Operand::Operand(const Matrix& matrix, int batch, int mn, int k)
    : matrix_(matrix), batch_(matrix.batch == 0 ? 1 : batch), mn_(mn), k_(k) {
  const auto is_contiguous = [](int size, std::int64_t stride) { return size == 1 || stride == 1; };
  const auto is_outer = [&](int size, std::int64_t stride) {
    return size == 1 || (stride > 0 && tma_accepts(bytes(stride)));
  };
  if (reinterpret_cast<std::uintptr_t>(matrix.data) % 16 != 0 || !is_outer(batch_, matrix.batch)) {
    return;
  }
  if (is_contiguous(k, matrix.column) && is_outer(mn, matrix.row)) {
    layout_ = Layout::kKMajor;
  } else if (is_contiguous(mn, matrix.row) && is_outer(k, matrix.column)) {
    layout_ = Layout::kMnMajor;
  }
}

Operand Operand::a(const GemmProblem& problem) {
  Operand a(problem.a, problem.batch, problem.rows, problem.k);
  // wgmma cannot transpose bytes, the loops for narrow weights do not, and a group may start at a
  // row that is not aligned.
  if (a.mn_major() && (size_of(problem.b.dtype) == 1 || problem.grouped)) {
    a.layout_ = Layout::kUnreadable;
  }
  return a;
}

Operand Operand::b(const GemmProblem& problem) {
  Matrix by_mn = problem.b;
  std::swap(by_mn.row, by_mn.column);
  Operand b(by_mn, problem.batch, problem.columns,
            problem.packed() ? packed_row_bytes(problem.k) : problem.k);
  if (narrow_gemm::has_narrow_weights(problem)) {
    b.row_bytes_ = narrow_gemm::code_bytes(narrow_gemm::format_of(problem), Config{}.block_k());
  }
  b.in_halves_ = problem.gate.layout == Gate::Layout::kHalves;
  const bool has_aligned_ups = !b.in_halves_ || tma_accepts(b.bytes(problem.out_columns()));
  if (b.mn_major() && (size_of(problem.b.dtype) == 1 || !has_aligned_ups)) {
    b.layout_ = Layout::kUnreadable;
  }
  if (b.mn_major() && b.in_halves_) b.row_bytes_ /= 2;
  b.gate_run_ = problem.rounding.exists()                                 ? kScaleBlock
                : gates_in_registers(problem) && !is_fp8(problem.a.dtype) ? 8
                                                                          : kSubtile / 2;
  return b;
}

std::int64_t Operand::pitch() const {
  return round_up<std::int64_t>(k_, bytes(k_) > 256 ? 128 / bytes(1) : 16 / bytes(1));
}

std::size_t Operand::copy_bytes() const {
  if (layout_ != Layout::kUnreadable) return 0;
  return round_up<std::int64_t>(bytes(pitch()) * mn_ * batch_, 256);
}

Boxing Operand::boxing(int box_mn, int tile_mn) const {
  if (mn_major() || in_halves_)
    return {.box_mn = Divisor(in_halves_ ? max(kSubtile, 2 * gate_run_) : kSubtile)};
  if (tile_mn == 0) return {.box_mn = Divisor(box_mn)};
  return {.box_mn = Divisor(box_mn), .end = mn_, .last_mn = mn_ % tile_mn % box_mn};
}

Source Operand::prepare(const Reading& reading, std::byte* room, const Launch& launch) const {
  Matrix matrix = matrix_;
  if (layout_ == Layout::kUnreadable) {
    matrix = {
        .data = room, .batch = pitch() * mn_, .row = pitch(), .column = 1, .dtype = matrix_.dtype};
    repack(matrix_, matrix, batch_, mn_, k_, launch);
  }

  const auto describe = [&](int box_mn) {
    std::array<TensorMapAxis, 4> axes{};
    if (mn_major()) {
      axes[0] = {.size = k_, .stride = bytes(matrix.column), .box = kSubtile};
      if (in_halves_) axes[1] = {.size = 2, .stride = bytes(mn_ / 2), .box = 2};
    } else if (in_halves_) {
      axes[0] = {.size = mn_ / 2, .stride = bytes(matrix.row), .box = gate_run_};
      axes[1] = {.size = 2, .stride = bytes(matrix.row) * (mn_ / 2), .box = 2};
      const int runs = box_mn / (2 * gate_run_);
      axes[3] = {.size = runs, .stride = bytes(matrix.row) * gate_run_, .box = runs};
    } else {
      axes[0] = {.size = mn_, .stride = bytes(matrix.row), .box = box_mn};
    }
    axes[2] = {.size = batch_, .stride = bytes(matrix.batch)};
    return make_tensor_map(reinterpret_cast<std::uintptr_t>(matrix.data),
                           !mn_major()  ? k_
                           : in_halves_ ? mn_ / 2
                                        : mn_,
                           axes, reading.fetched_bytes, size_of(matrix.dtype),
                           {.bytes = row_bytes_});
  };
  Source source{reading};
  source.mn_shift = in_halves_ ? 1 : 0;
  source.mn_major = mn_major();
  source.row_bytes = row_bytes_;
  source.batched = batch_ > 1;
  source.map = describe(reading.box_mn.value());
  if (reading.last_mn > 0) source.last_map = describe(reading.last_mn);
  return source;
}

}  // namespace tilewright::cuda::hopper_gemm
