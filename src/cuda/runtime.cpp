#include "cuda/runtime.h"

#include <array>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

// Always to the device's maximum, so that launches of different sizes cannot undo each other.
void raise_shared_memory_limit(const void* kernel, const Target& target) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> raised;

  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  const std::scoped_lock lock(mutex);
  if (raised.contains({device, kernel})) return;

  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int limit = target.shared_memory - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "raising a kernel's shared-memory limit");
  raised.emplace(device, kernel);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next, innocent caller would be blamed.
  throw DeviceError(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status) +
                    " (" + cudaGetErrorName(status) + ")");
}

void launch_kernel(const void* kernel, const LaunchShape& shape, const Launch& launch,
                   const void* params) {
  if (shape.shared_bytes > 0) raise_shared_memory_limit(kernel, launch.target);

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[count++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = static_cast<unsigned>(shape.cluster), .y = 1, .z = 1};
  }
  if (shape.starts_early && launch.target.sm >= 90) {
    cudaLaunchAttribute& early = attributes[count++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }

  const cudaLaunchConfig_t config{
      .gridDim = shape.grid,
      .blockDim = dim3(shape.threads),
      .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
      .stream = static_cast<cudaStream_t>(launch.stream),
      .attrs = attributes.data(),
      .numAttrs = count,
  };
  void* argument = const_cast<void*>(params);  // CUDA only reads it.
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace tilewright::cuda
