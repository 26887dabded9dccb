#pragma once
#include "cuda/gemm/hopper/params.h"
namespace tilewright::cuda::hopper_gemm {
TW_DEVICE void mark(const Params& params, int slot, bool who) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b64 t, c;\nsetp.ne.b32 p, %1, 0;\n"
      "@p mov.u64 t, %%globaltimer;\n@p mov.u64 c, %%clock64;\n@p st.global.v2.b64 [%0], {t, "
      "c};\n}" ::"l"(params.trace + 2 * (blockIdx.x * 32 + slot)),
      "r"(int(who && params.trace != nullptr && slot < 32))
      : "memory");
}
}  // namespace tilewright::cuda::hopper_gemm
