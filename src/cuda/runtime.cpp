#include "cuda/runtime.h"

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdlib>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "core/architectures.h"
#include "cuda/device.h"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

CUkernel prepare(const void* kernel, int device, const Target& target) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  cudaKernel_t handle = nullptr;
  check(cudaGetKernel(&handle, kernel), "loading a kernel");
  // Always to the device's maximum, so that launches of different sizes cannot undo each other.
  const int limit = target.shared_memory - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaKernelSetAttributeForDevice(handle, cudaFuncAttributeMaxDynamicSharedMemorySize, limit,
                                        device),
        "raising a kernel's shared-memory limit");
  return handle;
}

/// The driver's handle, ready for the current device. It belongs to no context, so it never goes
/// stale. Preparing twice does no harm, so each thread keeps its own table and takes no lock.
CUkernel handle_of(const void* kernel, const Target& target) {
  thread_local std::map<std::pair<const void*, int>, CUkernel> prepared;
  const int device = current_device();
  CUkernel& handle = prepared[{kernel, device}];
  if (handle == nullptr) handle = prepare(kernel, device, target);
  return handle;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();                               // Or the next, innocent caller would be blamed.
  if (status == cudaErrorNoKernelImageForDevice) {  // A Jetson may refuse another card's code.
    throw DeviceError(missing_code(target_of(current_device()).sm));
  }
  throw DeviceError(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status) +
                    " (" + cudaGetErrorName(status) + ")");
}

std::uint64_t fresh_token(std::uint64_t* flags, int count, const Launch& launch) {
  static const bool kClears = std::getenv("TILEWRIGHT_CLEAR_FLAGS") != nullptr;
  if (kClears && count > 0) {
    check(
        cudaMemsetAsync(flags, 0, count * sizeof(*flags), static_cast<cudaStream_t>(launch.stream)),
        "clearing flags");
  }
  thread_local std::mt19937_64 tokens = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return tokens();
}

void launch_kernel(const void* kernel, const LaunchShape& shape, const Launch& launch,
                   const void* params) {
  static const auto kLaunch =
      reinterpret_cast<PFN_cuLaunchKernelEx_v11060>(driver_function("cuLaunchKernelEx"));

  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (shape.cluster > 1 || shape.spreads) {
    CUlaunchAttribute& cluster = attributes[count++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {.x = static_cast<unsigned>(shape.cluster), .y = 1, .z = 1};
  }
  if (shape.cluster > 1) {
    // By default, a pair that could fit on one SM does not start on SMs whose neighbours are busy.
    // It would then wait for as long as another stream's kernel holds most of the GPU.
    CUlaunchAttribute& policy = attributes[count++];
    policy.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
    policy.value.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
  }
  if (shape.pdl && launch.target.sm >= 90) {
    CUlaunchAttribute& early = attributes[count++];
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
  }

  const CUlaunchConfig config{
      .gridDimX = shape.grid.x,
      .gridDimY = shape.grid.y,
      .gridDimZ = shape.grid.z,
      .blockDimX = static_cast<unsigned>(shape.threads),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
      .hStream = static_cast<CUstream>(launch.stream),
      .attrs = attributes.data(),
      .numAttrs = count,
  };
  auto* const function = reinterpret_cast<CUfunction>(handle_of(kernel, launch.target));
  void* argument = const_cast<void*>(params);  // CUDA only reads it.
  // The driver and the runtime number their errors alike.
  check(static_cast<cudaError_t>(kLaunch(&config, function, &argument, nullptr)),
        "launching a kernel");
}

}  // namespace tilewright::cuda
