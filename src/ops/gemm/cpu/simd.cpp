// A GEMM's loops, for the instruction set being compiled for.
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/cpu/simd_activation.h"
#include "ops/gemm/cpu/simd_mma.h"
#include "ops/gemm/cpu/simd_packed.h"

namespace tilewright::cpu {

template <>
constinit const GemmLoops Compiled<GemmLoops, Isa::TILEWRIGHT_ISA>::kLoops{
    .add_outer_products = add_outer_products,
    .add_dots = add_dots,
    .stream_dots = stream_dots,
    .stream_packed_dots = stream_packed_dots,
    .widen = widen,
    .activate = activate,
};

}  // namespace tilewright::cpu
