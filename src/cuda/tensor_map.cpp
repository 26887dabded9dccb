#include "cuda/tensor_map.h"

#include <string>

#include "cuda/device.h"
#include "tilewright/error.h"

namespace tilewright::cuda {

CUtensorMap make_tensor_map(std::uintptr_t address, int columns,
                            const std::array<TensorMapAxis, 4>& axes, int fetched_bytes,
                            int element_bytes) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 5> sizes{static_cast<cuuint64_t>(columns)};
  std::array<cuuint64_t, 4> strides{};
  constexpr int kSwizzleBytes = 128;  // A box is one panel of a SharedTile wide.
  std::array<cuuint32_t, 5> box{static_cast<cuuint32_t>(kSwizzleBytes / element_bytes)};
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    sizes[i + 1] = static_cast<cuuint64_t>(axes[i].size);
    strides[i] = static_cast<cuuint64_t>(axes[i].stride);
    box[i + 1] = static_cast<cuuint32_t>(axes[i].box);
  }
  CUtensorMap map;
  const CUresult status = kEncode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      sizes.size(),
      reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
      sizes.data(), strides.data(), box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B,
      fetched_bytes == 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                           : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace tilewright::cuda
