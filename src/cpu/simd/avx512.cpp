// The kernels for AVX-512 (F, BW, DQ and VL).
#include "cpu/simd/table.h"

namespace tilewright::cpu {

constinit const Kernels kAvx512Kernels = kTable;

}  // namespace tilewright::cpu
