// Copies an operand that a kernel cannot read where it lies.
#pragma once

#include "core/operator.h"
#include "ops/gemm/problem.h"

namespace tilewright::cuda {

/// `from` has any strides and alignment, and values of up to four bytes. The rows of `to` are
/// contiguous, and start at multiples of 16 bytes; each is filled with zeros up to the next.
void repack(const Matrix& from, const Matrix& to, int batch, int rows, int columns,
            const Launch& launch);

}  // namespace tilewright::cuda
