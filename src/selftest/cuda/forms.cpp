// Which forms of the self-test a GPU can run, and how their matrices get there and back.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/floats.h"
#include "cuda/device.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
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

  /// Of a 16-bit matrix. A kernel that asks for no rows gets no map.
  [[nodiscard]] CUtensorMap map(int box_rows) const {
    if (box_rows == 0) return {};
    return cuda::make_tensor_map(reinterpret_cast<std::uintptr_t>(data()), columns_,
                                 {{{.size = rows_, .stride = 2 * columns_, .box = box_rows}}});
  }

 private:
  int rows_, columns_;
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
    cuda::launch_kernel(
        kernel.function,
        {.grid = kernel.grid, .threads = kernel.threads, .shared_bytes = kernel.shared_bytes},
        {.target = cuda::target_of(device)},
        kernels::Operands{.left_map = left.map(kernel.left_box_rows),
                          .right_map = right.map(kernel.right_box_rows),
                          .left = left.data(),
                          .right = right.data(),
                          .result = static_cast<float*>(out.data()),
                          .dim = inputs.right.columns,
                          .dtype = inputs.dtype,
                          .starts_hidden = starts_hidden});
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
    forms.push_back({.name = "blackwell", .pv = on_device(device, kernels::blackwell_pv)});
  }
  return forms;
}

}  // namespace tilewright::stages
