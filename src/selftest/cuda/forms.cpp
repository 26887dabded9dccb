// Which forms of the self-test a GPU can run, and how their matrices get there and back.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/floats.h"
#include "cuda/device.h"
#include "cuda/runtime.h"
#include "selftest/cuda/kernels.h"
#include "selftest/form.h"
#include "tilewright/error.h"

namespace tilewright::stages {
namespace {

namespace kernels = cuda::selftest;

/// A matrix in device memory, as fp32 or as a 16-bit type.
class DeviceMatrix {
 public:
  DeviceMatrix(const Matrix& matrix, DType dtype)
      : rows_(matrix.rows),
        columns_(matrix.columns),
        dtype_(dtype),
        bytes_(matrix.values.size() * size_of(dtype)),
        buffer_(bytes_, /*stream=*/nullptr) {
    if (bytes_ == 0) return;
    std::vector<std::uint16_t> bits(matrix.values.size());
    std::ranges::transform(matrix.values, bits.begin(), [dtype](float value) {
      return dtype == DType::kFloat16 ? host::Float16(value).bits : host::BFloat16(value).bits;
    });
    const void* source = matrix.values.data();
    if (dtype != DType::kFloat32) source = bits.data();
    cuda::check(cudaMemcpy(data(), source, bytes_, cudaMemcpyHostToDevice), "copying to the GPU");
  }

  [[nodiscard]] void* data() const { return buffer_.data(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] TensorView view() const {
    return TensorView::contiguous(data(), dtype_, {rows_, columns_});
  }

 private:
  int rows_, columns_;
  DType dtype_;
  std::size_t bytes_;
  cuda::StreamBuffer buffer_;
};

Stage on_device(int device, kernels::Kernel (*kernel_for)(DType, int), bool starts_hidden = false) {
  return [=](const Inputs& inputs, Matrix& result) {
    const kernels::Kernel kernel = kernel_for(inputs.dtype, inputs.right.columns);
    if (kernel.function == nullptr) throw DeviceError("no kernel is built for this case");
    const cuda::DeviceGuard guard(device);
    const bool is_gemm = !inputs.right.values.empty();
    const DeviceMatrix left(inputs.left, is_gemm ? inputs.dtype : DType::kFloat32);
    const DeviceMatrix right(inputs.right, inputs.dtype);
    const DeviceMatrix out(result, DType::kFloat32);
    kernels::launch_stage(kernel, left.view(), right.view(), out.view(), starts_hidden,
                          {.target = cuda::target_of(device)});
    cuda::copy_to_host(result.values.data(), out.data(), out.bytes(), /*stream=*/nullptr);
  };
}

}  // namespace

std::vector<Form> gpu_forms(int device) {
  const int sm = cuda::target_of(device).sm;
  std::vector<Form> forms;
  if (sm >= 80) {
    forms.push_back({.name = "portable",
                     .qk = on_device(device, kernels::portable_qk),
                     .softmax = on_device(device, kernels::any_softmax, /*starts_hidden=*/true),
                     .pv = on_device(device, kernels::portable_pv)});
  }
  if (sm == 90) {
    forms.push_back({.name = "hopper",
                     .qk = on_device(device, kernels::hopper_qk),
                     .softmax = on_device(device, kernels::any_softmax),
                     .pv = on_device(device, kernels::hopper_pv)});
  }
  if (sm == 100) {
    forms.push_back({.name = "blackwell",
                     .qk = on_device(device, kernels::blackwell_qk),
                     .softmax = on_device(device, kernels::blackwell_softmax),
                     .pv = on_device(device, kernels::blackwell_pv)});
  }
  return forms;
}

}  // namespace tilewright::stages
