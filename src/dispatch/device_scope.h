// What a call needs from its device. This hides from dispatch whether that is the CPU or a GPU,
// and whether the build has CUDA at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/indices.h"
#include "core/operator.h"
#include "tilewright/context.h"
#include "tilewright/tensor.h"

#if TILEWRIGHT_WITH_CUDA
#include "cuda/device.h"
#endif

namespace tilewright {

/// Throws DeviceError for a GPU that this build cannot reach.
Target target_for(Device device, const Context& context);

/// Keeps the device current, and the call's memory alive, until the work has been enqueued.
class DeviceScope {
 public:
  DeviceScope(Device device, const Context& context);

  /// The workspace: null for 0 bytes. Call it once.
  void* allocate(std::size_t bytes);

  /// Always on the CPU. On a GPU it costs a wait, so only under TILEWRIGHT_CHECK=1, and never while
  /// a graph is being captured.
  [[nodiscard]] bool checks_indices() const;

  /// The same values in host memory, valid for the life of this scope.
  Indices on_host(const Indices& indices, std::int64_t rows, std::int64_t columns = 1);

 private:
  bool on_gpu_;
  const Context* context_;
  std::vector<std::vector<std::byte>> host_buffers_;
#if TILEWRIGHT_WITH_CUDA
  std::optional<cuda::DeviceGuard> guard_;
  std::optional<cuda::StreamBuffer> device_buffer_;
#endif
};

}  // namespace tilewright
