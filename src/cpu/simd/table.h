// The kernels for the instruction set being compiled for. One source file for each set includes it.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/attention.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/softmax.h"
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
