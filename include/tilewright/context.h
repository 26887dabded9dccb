#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace tilewright {

/// Where and how a call runs. The defaults suit a simple program.
struct Context {
  /// A `cudaStream_t` of the tensors' device. CPU calls return when they are done.
  void* stream = nullptr;

  /// Supplies workspace on the tensors' device, at most once a call, aligned to 16 bytes. It may
  /// hold anything, and must stay valid until the call's work on `stream` ends. If this is empty,
  /// GPU calls use CUDA's stream-ordered allocator.
  std::function<void*(std::size_t bytes)> allocate;

  /// Restricts the choice of kernel to a back end ("blackwell", "hopper", "portable", "cpu",
  /// "reference") or to one operator, by its full name. If this is empty, the fastest that supports
  /// the call runs, of those that have run on their hardware or have won in tuning.
  std::string_view backend;

  /// CPU threads to use; 0 means OpenMP's default.
  int threads = 0;
};

}  // namespace tilewright
