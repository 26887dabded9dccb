#include "tilewright/tensor.h"

#include <algorithm>
#include <utility>

#include "core/reject.h"

namespace tilewright {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return "bool";
    case DType::kInt8:
      return "int8";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
    case DType::kFloat8E4M3:
      return "float8_e4m3fn";
    case DType::kFloat8E5M2:
      return "float8_e5m2";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
    case DType::kFloat64:
      return "float64";
    case DType::kFloat8E8M0:
      return "float8_e8m0fnu";
    case DType::kUInt8:
      return "uint8";
  }
  return "unknown";
}

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) {
    reject("shape has ", shape.size(), " dimensions, but must have at most ", kMaxRank);
  }
  TensorView view{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(view.shape[axis], 1), &stride)) {
      reject("shape is ", shape_of(view), ", but must have fewer than 2^63 elements");
    }
  }
  return view;
}

TensorView TensorView::transposed(int first, int second) const {
  if (std::min(first, second) < 0 || std::max(first, second) >= std::min(rank, kMaxRank)) {
    reject("the dimensions to exchange are ", first, " and ", second, ", but must be from 0 to ",
           rank - 1);
  }
  TensorView view = *this;
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

}  // namespace tilewright
