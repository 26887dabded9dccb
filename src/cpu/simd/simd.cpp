// The loops that every operation uses, for the instruction set being compiled for.
#include "cpu/simd/convert.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace tilewright::cpu {

template <>
constinit const Kernels Compiled<Kernels, Isa::TILEWRIGHT_ISA>::kLoops{
    .lanes = kLanes,
    .read = read,
    .write = write,
};

}  // namespace tilewright::cpu
