// The kernels for the instruction set being compiled for. One source file for each set includes it.
#pragma once

#include "ops/gemm/cpu/simd_activation.h"
#include "ops/attention/cpu/simd_mma.h"
#include "cpu/simd/convert.h"
#include "ops/gemm/cpu/simd_mma.h"
#include "cpu/simd/kernels.h"
#include "ops/attention/cpu/simd_softmax.h"
#include "cpu/simd/vector.h"

namespace tilewright::cpu {

constexpr Kernels kTable{
    .lanes = kLanes,
    .read = read,
    .write = write,
    .arrange_mask = arrange_mask,
    .score = score,
    .softmax = softmax,
    .accumulate = accumulate,
    .add_products = add_products,
    .add_dots = add_dots,
    .stream_dots = stream_dots,
    .activate = activate,
};

}  // namespace tilewright::cpu
