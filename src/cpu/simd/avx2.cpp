// The kernels for AVX2 with FMA and F16C.
#include "cpu/simd/table.h"

namespace tilewright::cpu {

constinit const Kernels kAvx2Kernels = kTable;

}  // namespace tilewright::cpu
