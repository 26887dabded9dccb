// What the rest of the library needs from CUDA, with none of CUDA's types. Every function is
// thread-safe, and throws DeviceError if CUDA fails. Only device_count() works with no driver.
#pragma once

#include <cstddef>
#include <string>

#include "core/operator.h"

namespace tilewright::cuda {

/// The GPUs that this process can use: 0 if there is no driver, or one that is too old.
int device_count();

/// Such as "NVIDIA H100 80GB HBM3".
std::string device_name(int device);

/// Read once for all devices. This creates no context.
const Target& target_of(int device);

/// A function of libcuda, which the library does not link. Callers keep the result.
void* driver_function(const char* name);

/// The device of this thread's context, or -1 if it has none. The runtime would answer "device 0",
/// and going back to that would create a context there, which takes hundreds of megabytes.
int current_device();

/// Makes a context of the device current, even on a thread that has never used CUDA, and puts
/// back what was current before.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  void* previous_context_ = nullptr;
  void* set_context_ = nullptr;  ///< cuCtxSetCurrent, if there is anything to put back.
};

/// Memory on the current device, for the work that enters `stream` during this object's life.
/// Neither end waits for the device, and both can be captured in a graph.
class StreamBuffer {
 public:
  StreamBuffer(std::size_t bytes, void* stream);
  StreamBuffer(const StreamBuffer&) = delete;
  StreamBuffer& operator=(const StreamBuffer&) = delete;
  ~StreamBuffer();

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  void* stream_ = nullptr;
};

/// Copies after the stream's earlier work, and waits for the copy.
void copy_to_host(void* destination, const void* source, std::size_t bytes, void* stream);

/// Whether the stream is recording a graph, in which case nothing may wait for it.
bool is_capturing(void* stream);

}  // namespace tilewright::cuda
