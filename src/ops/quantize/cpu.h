// The part of the CPU's quantize that moe's gather shares.
#pragma once

#include "cpu/simd/kernels.h"
#include "ops/quantize/problem.h"

namespace tilewright::cpu {

/// A problem of one row, on the calling thread.
void quantize_row(const QuantizeProblem& problem, const Kernels& kernels);

}  // namespace tilewright::cpu
