#include "dispatch/device_scope.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <string_view>

#include "core/architectures.h"
#include "core/reject.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

/// OpenMP ends the process if it cannot start a thread.
constexpr int kMaxThreads = 4096;
constexpr std::uintptr_t kWorkspaceAlignment = 16;

}  // namespace

Target target_for(Device device, const Context& context) {
  if (context.threads < 0 || context.threads > kMaxThreads) {
    reject("threads is ", context.threads, ", but must be from 1 to ", kMaxThreads,
           ", or 0 for the default");
  }
  if (device.kind == Device::Kind::kCpu) {
    return {.processors = context.threads > 0 ? context.threads : omp_get_max_threads()};
  }
#if TILEWRIGHT_WITH_CUDA
  const Target& target = cuda::target_of(device.index);
  if (!built_architectures().serves(target.sm)) throw DeviceError(missing_code(target.sm));
  return target;
#else
  throw DeviceError(
      "the tensors are on a GPU, but this build of tilewright has no CUDA back end; install it "
      "again with nvcc on the PATH");
#endif
}

DeviceScope::DeviceScope(Device device, const Context& context)
    : on_gpu_(device.kind == Device::Kind::kCuda), context_(&context) {
#if TILEWRIGHT_WITH_CUDA
  if (on_gpu_) guard_.emplace(device.index);
#endif
}

void* DeviceScope::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context_->allocate) {
    void* workspace = context_->allocate(bytes);
    if (workspace == nullptr) throw std::bad_alloc();
    if (reinterpret_cast<std::uintptr_t>(workspace) % kWorkspaceAlignment != 0) {
      reject("allocate returned address ", workspace, ", but must align workspace to ",
             kWorkspaceAlignment, " bytes");
    }
    return workspace;
  }
#if TILEWRIGHT_WITH_CUDA
  if (on_gpu_) return device_buffer_.emplace(bytes, context_->stream).data();
#endif
  return host_buffers_.emplace_back(bytes).data();
}

bool DeviceScope::checks_indices() const {
#if TILEWRIGHT_WITH_CUDA
  if (on_gpu_) {
    static const bool kAsked = [] {
      const char* setting = std::getenv("TILEWRIGHT_CHECK");
      return setting != nullptr && std::string_view(setting) == "1";
    }();
    return kAsked && !cuda::is_capturing(context_->stream);
  }
#endif
  return !on_gpu_;
}

Indices DeviceScope::on_host(const Indices& indices, std::int64_t rows, std::int64_t columns) {
  if (!on_gpu_ || rows == 0 || columns == 0) return indices;

  // Copying all that the tensor spans, gaps included, keeps its strides valid.
  const std::int64_t size = indices.wide ? 8 : 4;
  const std::int64_t down = (rows - 1) * indices.row * size;
  const std::int64_t across = (columns - 1) * indices.column * size;
  const std::int64_t before = -std::min<std::int64_t>(down, 0) - std::min<std::int64_t>(across, 0);
  std::vector<std::byte>& copy =
      host_buffers_.emplace_back(std::abs(down) + std::abs(across) + size);
#if TILEWRIGHT_WITH_CUDA
  cuda::copy_to_host(copy.data(), static_cast<const std::byte*>(indices.data) - before, copy.size(),
                     context_->stream);
#endif
  Indices result = indices;
  result.data = copy.data() + before;
  return result;
}

}  // namespace tilewright
