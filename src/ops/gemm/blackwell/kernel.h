#pragma once

#include "ops/gemm/hopper/params.h"

namespace tilewright::cuda::blackwell_gemm {

/// One kernel serves both types, and every shape that has 128 columns and over 64 rows.
hopper_gemm::Kernel kernel();

}  // namespace tilewright::cuda::blackwell_gemm
