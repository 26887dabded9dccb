#include "cuda/tensor_map.h"

#include <string>

#include "cuda/device.h"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

CUtensorMapDataType type_of(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_of(BoxRow row) {
  if (!row.swizzled) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (row.bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return row.bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

CUtensorMap make_tensor_map(std::uintptr_t address, int columns,
                            const std::array<TensorMapAxis, 4>& axes, int fetched_bytes,
                            int element_bytes, BoxRow row) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 5> sizes{static_cast<cuuint64_t>(columns)};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 5> box{static_cast<cuuint32_t>(row.bytes / element_bytes)};
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    sizes[i + 1] = static_cast<cuuint64_t>(axes[i].size);
    strides[i] = static_cast<cuuint64_t>(axes[i].stride);
    box[i + 1] = static_cast<cuuint32_t>(axes[i].box);
  }
  CUtensorMap map;
  const CUresult status =
      kEncode(&map, type_of(element_bytes), sizes.size(),
              reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
              sizes.data(), strides.data(), box.data(), kEveryElement.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(row),
              fetched_bytes == 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                   : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace tilewright::cuda
