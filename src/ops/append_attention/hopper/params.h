// What the host tells the decode kernel about the tokens that it appends.
#pragma once

#include <cstdint>

#include "ops/append_attention/problem.h"
#include "ops/attention/hopper/decode/params.h"

namespace tilewright::cuda::decode {

struct AppendParams : Params {
  HeadTransform transform;
  Rows k, v;
  Words positions;
  std::uint32_t table_row = 0;  ///< The stride of cos_sin, in runs of eight values.
};

using AppendKernel = void (*)(AppendParams);
AppendKernel append_kernel_for(DType dtype, int dim);

}  // namespace tilewright::cuda::decode
