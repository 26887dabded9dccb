// The kernels for AVX-512 (F, BW, DQ and VL).
#ifndef __clang__
// GCC 12 takes the undefined vectors in its own intrinsics for mistakes.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include "cpu/simd/table.h"

namespace tilewright::cpu {

constinit const Kernels kAvx512Kernels = kTable;

}  // namespace tilewright::cpu
