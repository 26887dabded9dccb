#include "ops/gemm/portable/operands.h"

#include <cstdint>
#include <utility>

#include "ops/gemm/narrow/layout.h"
#include "ops/gemm/portable/config.h"
#include "ops/gemm/repack.h"

namespace tilewright::cuda::portable_gemm {
namespace {

/// Of the copies in the workspace, and of their rows: a sector of the cache.
constexpr std::size_t kAlignment = 32;

bool is_whole_vectors(std::int64_t values, DType dtype) {
  return values * size_of(dtype) % kVectorBytes == 0;
}

/// b is read MN-major only if it lies so, and any ups that follow its gates start at a vector.
bool is_read_k_major(const GemmProblem& problem) {
  if (narrow_gemm::has_narrow_weights(problem)) return true;
  if (problem.b.column != 1 || problem.b.row == 1) return true;
  return problem.gate.layout == Gate::Layout::kHalves &&
         !is_whole_vectors(problem.out_columns(), problem.b.dtype);
}

}  // namespace

bool Operands::Operand::is_readable() const {
  if (rows == 0 || columns == 0) return true;
  return matrix.column == 1 && is_whole_vectors(columns, matrix.dtype) &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         is_whole_vectors(matrix.row, matrix.dtype) && is_whole_vectors(matrix.batch, matrix.dtype);
}

std::size_t Operands::Operand::copy_size() const {
  if (is_readable()) return 0;
  return round_up(static_cast<std::size_t>(columns) * size_of(matrix.dtype), kAlignment) * rows *
         batch;
}

Matrix Operands::Operand::readable(std::byte* spare, const Launch& launch) const {
  if (is_readable()) return matrix;
  const auto values = static_cast<std::int64_t>(copy_size() / size_of(matrix.dtype)) / batch;
  const Matrix copy{.data = spare,
                    .batch = batch > 1 ? values : 0,
                    .row = values / rows,
                    .column = 1,
                    .dtype = matrix.dtype};
  repack(matrix, copy, batch, rows, columns, launch);
  return copy;
}

Operands::Operands(const GemmProblem& problem)
    : problem_(problem),
      b_k_major_(is_read_k_major(problem)),
      a_{.matrix = problem.a,
         .batch = problem.a.batch == 0 ? 1 : problem.batch,
         .rows = problem.rows,
         .columns = problem.k},
      b_{.matrix = b_k_major_ ? transposed(problem.b) : problem.b,
         .batch = problem.b.batch == 0 ? 1 : problem.batch,
         .rows = b_k_major_ ? problem.columns : problem.k,
         .columns = b_k_major_ ? problem.k : problem.columns} {
  if (problem.packed()) b_.columns = packed_row_bytes(problem.k);
}

std::size_t Operands::workspace_size() const {
  const std::size_t copies = a_.copy_size() + b_.copy_size();
  return copies == 0 ? 0 : kAlignment + copies;
}

GemmProblem Operands::prepare(const Launch& launch) const {
  auto* spare = reinterpret_cast<std::byte*>(
      round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment));
  GemmProblem problem = problem_;
  problem.a = a_.readable(spare, launch);
  problem.b = b_.readable(spare + a_.copy_size(), launch);
  if (b_k_major_) problem.b = transposed(problem.b);
  return problem;
}

}  // namespace tilewright::cuda::portable_gemm
