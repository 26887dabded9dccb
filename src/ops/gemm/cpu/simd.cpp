// A GEMM's loops, for the instruction set being compiled for.
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/cpu/simd_activation.h"
#include "ops/gemm/cpu/simd_mma.h"

namespace tilewright::cpu {

template <>
constinit const GemmLoops Compiled<GemmLoops, Isa::TILEWRIGHT_ISA>::kLoops{
    .add_outer_products = add_outer_products,
    .add_dots = add_dots,
    .stream_dots = stream_dots,
    .activate = activate,
};

}  // namespace tilewright::cpu
