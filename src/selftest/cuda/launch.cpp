#include <cstdint>

#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest {
namespace {

/// Of a 16-bit matrix. A kernel that asks for no rows gets no map.
CUtensorMap map_of(const TensorView& matrix, int box_rows) {
  if (box_rows == 0) return {};
  return make_tensor_map(
      reinterpret_cast<std::uintptr_t>(matrix.data), static_cast<int>(matrix.shape[1]),
      {{{.size = matrix.shape[0], .stride = 2 * matrix.shape[1], .box = box_rows}}});
}

}  // namespace

void launch_stage(const Kernel& kernel, const TensorView& left, const TensorView& right,
                  const TensorView& result, bool starts_hidden, const Launch& launch) {
  launch_kernel(
      kernel.function,
      {.grid = kernel.grid, .threads = kernel.threads, .shared_bytes = kernel.shared_bytes}, launch,
      Operands{.left_map = map_of(left, kernel.left_box_rows),
               .right_map = map_of(right, kernel.right_box_rows),
               .left = left.data,
               .right = right.data,
               .result = static_cast<float*>(result.data),
               .dim = static_cast<int>(right.shape[1]),
               .dtype = right.dtype,
               .starts_hidden = starts_hidden});
}

}  // namespace tilewright::cuda::selftest
