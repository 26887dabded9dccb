// The kernels for any processor: SSE2 on x86-64, and NEON on aarch64.
#include "cpu/simd/table.h"

namespace tilewright::cpu {

constinit const Kernels kBaselineKernels = kTable;

}  // namespace tilewright::cpu
