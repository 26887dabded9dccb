#include "cuda/device.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "cuda/runtime.h"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading a device's attributes");
  return value;
}

std::vector<Target> read_targets() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for GPUs");
  std::vector<Target> targets;
  targets.reserve(count);
  for (int device = 0; device < count; ++device) {
    targets.push_back({
        .sm = (10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor)) +
              attribute_of(device, cudaDevAttrComputeCapabilityMinor),
        .processors = attribute_of(device, cudaDevAttrMultiProcessorCount),
        .shared_memory = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin),
    });
  }
  return targets;
}

CUcontext current_context() {
  static auto* const get =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  return get(&context) == CUDA_SUCCESS ? context : nullptr;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string device_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading a device's name");
  return properties.name;
}

const Target& target_of(int device) {
  static const std::vector<Target> targets = read_targets();
  if (device < 0 || device >= std::ssize(targets)) {
    throw DeviceError("there is no CUDA device " + std::to_string(device) + ": this process sees " +
                      std::to_string(targets.size()));
  }
  return targets[device];
}

void* driver_function(const char* name) {
  constexpr unsigned kAbiVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kAbiVersion, cudaEnableDefault, nullptr),
        "loading the CUDA driver");
  if (function == nullptr) throw DeviceError(std::string("the CUDA driver has no ") + name);
  return function;
}

int current_device() {
  static auto* const get =
      reinterpret_cast<PFN_cuCtxGetDevice_v2000>(driver_function("cuCtxGetDevice"));
  CUdevice device = 0;
  return get(&device) == CUDA_SUCCESS ? device : -1;
}

DeviceGuard::DeviceGuard(int device) {
  if (current_device() == device) return;
  static void* const set_context = driver_function("cuCtxSetCurrent");
  CUcontext context = current_context();
  check(cudaSetDevice(device), "selecting the tensors' device");
  previous_context_ = context;
  set_context_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (set_context_ == nullptr) return;
  reinterpret_cast<decltype(&cuCtxSetCurrent)>(set_context_)(
      static_cast<CUcontext>(previous_context_));
}

StreamBuffer::StreamBuffer(std::size_t bytes, void* stream) : stream_(stream) {
  if (bytes == 0) return;
  check(cudaMallocAsync(&data_, bytes, static_cast<cudaStream_t>(stream)), "allocating workspace");
}

StreamBuffer::~StreamBuffer() {
  if (data_ == nullptr) return;
  if (cudaFreeAsync(data_, static_cast<cudaStream_t>(stream_)) != cudaSuccess) cudaGetLastError();
}

void copy_to_host(void* destination, const void* source, std::size_t bytes, void* stream) {
  auto* const cuda_stream = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, cuda_stream),
        "copying to the host");
  check(cudaStreamSynchronize(cuda_stream), "waiting for a copy to the host");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying a stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tilewright::cuda
