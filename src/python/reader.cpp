// DLPack tensors become views here, and options become their C++ types.
#include "python/reader.h"

#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "tilewright/error.h"

namespace tilewright::python {
namespace {

struct KnownType {
  DLDataTypeCode code;
  DType dtype;
};

constexpr std::array<KnownType, 10> kKnownTypes{{
    {.code = kDLBfloat, .dtype = DType::kBFloat16},
    {.code = kDLFloat, .dtype = DType::kFloat16},
    {.code = kDLFloat, .dtype = DType::kFloat32},
    {.code = kDLInt, .dtype = DType::kInt32},
    {.code = kDLInt, .dtype = DType::kInt64},
    {.code = kDLFloat8_e4m3fn, .dtype = DType::kFloat8E4M3},
    {.code = kDLFloat8_e5m2, .dtype = DType::kFloat8E5M2},
    {.code = kDLBool, .dtype = DType::kBool},
    {.code = kDLInt, .dtype = DType::kInt8},
    {.code = kDLFloat, .dtype = DType::kFloat64},
}};

[[noreturn]] void refuse(std::string_view name, const std::string& reason) {
  throw InvalidArgument(std::string(name) + " " + reason);
}

DType dtype_of(DLDataType type, std::string_view name) {
  for (const KnownType& known : kKnownTypes) {
    if (type.code == known.code && type.bits == 8 * size_of(known.dtype) && type.lanes == 1) {
      return known.dtype;
    }
  }
  refuse(name, "has a dtype that no call takes");
}

Device device_of(DLDevice device, std::string_view name) {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU) return Device::cpu();
  refuse(name, "must be on the CPU or a CUDA device");
}

TensorView view_of(const DLTensor& tensor, std::string_view name) {
  if (tensor.ndim > TensorView::kMaxRank) {
    refuse(name,
           "has " + std::to_string(tensor.ndim) + " dimensions, but no call takes more than 4");
  }
  TensorView view{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  .dtype = dtype_of(tensor.dtype, name),
                  .device = device_of(tensor.device, name),
                  .rank = tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, view.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

}  // namespace

bool Reader::skip_none() {
  const bool none = arguments_[position_] == nullptr;
  if (none) ++position_;
  return none;
}

TensorView Reader::tensor(std::string_view name) {
  const DLTensor& tensor = *next().cast<DLTensor*>();
  if (!device_) device_ = tensor.device;
  return view_of(tensor, name);
}

std::optional<TensorView> Reader::optional_tensor(std::string_view name) {
  if (skip_none()) return std::nullopt;
  return tensor(name);
}

Scale Reader::scale(std::string_view name) {
  if (skip_none()) return 1.0F;
  if (arguments_[position_].type_index() == kTVMFFITensor) return tensor(name);
  return static_cast<float>(next().cast<double>());
}

Window Reader::window() {
  if (skip_none()) return {};
  const auto sides = next().cast<ffi::Tuple<std::int64_t, std::int64_t>>();
  return {.left = sides.get<0>(), .right = sides.get<1>()};
}

AttentionOptions Reader::attention_options() {
  const auto number = [this] {
    return skip_none() ? std::nullopt : std::optional(next().cast<double>());
  };
  return {.causal = next().cast<bool>(),
          .scale = number(),
          .window = window(),
          .softcap = number(),
          .sinks = optional_tensor("sinks"),
          .alibi_slopes = optional_tensor("alibi_slopes"),
          .batch_invariant = next().cast<bool>()};
}

Context Reader::context() {
  const DLDevice device = device_.value_or(DLDevice{.device_type = kDLCPU, .device_id = 0});
  if (!skip_none()) backend_ = next().cast<ffi::String>();
  // The workspace goes back to torch when the call returns, with its kernel perhaps still queued.
  // That is safe because torch reuses a block only for later work on the same stream.
  const auto allocate = [this, device](std::size_t bytes) {
    constexpr DLDataType kByte{.code = kDLUInt, .bits = 8, .lanes = 1};
    const auto size = static_cast<std::int64_t>(bytes);
    workspace_ =
        ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&size, 1), kByte, device);
    return workspace_.data_ptr();
  };
  return {.stream = TVMFFIEnvGetStream(device.device_type, device.device_id),
          .allocate = allocate,
          .backend = {backend_.data(), backend_.size()},
          .threads = next().cast<int>()};
}

}  // namespace tilewright::python
