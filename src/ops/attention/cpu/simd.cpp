// Attention's loops, for the instruction set being compiled for.
#include "ops/attention/cpu/loops.h"
#include "ops/attention/cpu/simd_mma.h"
#include "ops/attention/cpu/simd_softmax.h"

namespace tilewright::cpu {

template <>
constinit const AttentionLoops Compiled<AttentionLoops, Isa::TILEWRIGHT_ISA>::kLoops{
    .arrange_mask = arrange_mask,
    .score = score,
    .softmax = softmax,
    .accumulate = accumulate,
};

}  // namespace tilewright::cpu
