// A signal from one CTA to another, in a workspace that nobody has cleared.
//
// A flag is raised when it holds the launch's token: 64 random bits, which leftovers match once in
// 2^64 times. Its last reader lowers it, so a graph can replay the launch with the same token.
// A kernel that cleared flags would add some 2 us to calls that take 10.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "cuda/tile/fragment.cuh"

namespace tilewright::cuda {

class Flag {
 public:
  TW_DEVICE Flag(std::uint64_t& word, std::uint64_t token) : word_(word), token_(token) {}

  TW_DEVICE void raise() const { word_.store(token_, ::cuda::memory_order_release); }
  TW_DEVICE void lower() const { word_.store(~token_, ::cuda::memory_order_relaxed); }
  [[nodiscard]] TW_DEVICE bool is_raised() const {
    return word_.load(::cuda::memory_order_acquire) == token_;
  }

  /// For a whole warp, whose lanes may look at different flags. They leave together: a loop that
  /// could split them would cost the whole kernel its uniform registers.
  TW_DEVICE void wait(unsigned pause_ns) const {
    while (!__all_sync(kAllLanes, is_raised())) __nanosleep(pause_ns);
  }

 private:
  ::cuda::atomic_ref<std::uint64_t, ::cuda::thread_scope_device> word_;
  std::uint64_t token_;
};

}  // namespace tilewright::cuda
