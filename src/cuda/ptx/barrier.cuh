// Hopper's barriers and fences: mbarriers in shared memory, named barriers, and clusters.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/ptx/matrix.cuh"

namespace tilewright::ptx {

/// The address of the same place in the shared memory of another CTA of the cluster.
TW_DEVICE std::uint32_t address_in_cta(const void* pointer, int rank) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// Arrives on an mbarrier anywhere in the cluster.
TW_DEVICE void arrive_at(std::uint32_t address, bool condition) {
  asm volatile(
      "{\n"
      ".reg .pred condition;\n"
      "setp.ne.b32 condition, %1, 0;\n"
      "@condition mbarrier.arrive.shared::cluster.b64 _, [%0];\n"
      "}" ::"r"(address),
      "r"(static_cast<int>(condition))
      : "memory");
}

/// A phase ends when all arrivals, and all bytes that they announced, have come. Arrivals take a
/// condition and not a branch, which keeps the main loop in one basic block.
class Mbarrier {
 public:
  TW_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  /// Returns once the phase of this parity has ended. On a new barrier, parity 1 has.
  /// The long time limit lets the hardware park the warp: polling costs power.
  TW_DEVICE void wait(std::uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1, 10000000;\n"
        "@!ended bra again;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// Does not wait. If it is true, it orders memory as wait() does.
  TW_DEVICE bool has_ended(std::uint32_t parity) {
    int ended;
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "selp.b32 %0, 1, 0, ended;\n"
        "}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  TW_DEVICE void arrive(bool condition = true) {
    asm volatile(
        "{\n"
        ".reg .pred condition;\n"
        "setp.ne.b32 condition, %1, 0;\n"
        "@condition mbarrier.arrive.shared::cta.b64 _, [%0];\n"
        "}" ::"r"(address()),
        "r"(static_cast<int>(condition))
        : "memory");
  }

  /// Arrives, and announces bytes that TMA will deliver.
  TW_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  TW_DEVICE void arrive_times(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }

  /// Arrives once this thread's earlier cp.async copies have landed. Without `noinc` it would not
  /// count as an arrival, which is handier, but compute-sanitizer 13.0 misreads that form.
  TW_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// Arrives on this barrier's twin in another CTA.
  TW_DEVICE void arrive_in_cta(int rank, bool condition) {
    arrive_at(address_in_cta(this, rank), condition);
  }

  /// Copies words to the same place in any CTA of the cluster, as one arrival on this barrier's
  /// twin there. Unlike plain stores, it needs no fence.
  template <int Count>
  TW_DEVICE void send_to_cta(int rank, void* place, const int4 (&words)[Count]) {
    const std::uint32_t barrier = address_in_cta(this, rank);
    const std::uint32_t to = address_in_cta(place, rank);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "n"(Count * 16)
                 : "memory");
    TW_UNROLL for (int i = 0; i < Count; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1, %2, %3, %4}, [%5];"
          :
          : "r"(to + (16 * i)), "r"(words[i].x), "r"(words[i].y), "r"(words[i].z), "r"(words[i].w),
            "r"(barrier)
          : "memory");
    }
  }

  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// Between initialising mbarriers and the sync that announces them.
TW_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Lets TMA and wgmma see this thread's ordinary stores to shared memory.
TW_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Named barriers count threads. Barrier 0 is __syncthreads().
TW_DEVICE void named_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// As __syncthreads(), but warps may come to it at different places in the code.
TW_DEVICE void cta_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

/// Also tells all the threads whether the condition holds for any.
TW_DEVICE bool named_sync_any(int barrier, int threads, bool condition) {
  int any;
  asm volatile(
      "{\n"
      ".reg .pred condition;\n"
      "setp.ne.b32 condition, %3, 0;\n"
      "bar.red.or.pred condition, %1, %2, condition;\n"
      "selp.b32 %0, 1, 0, condition;\n"
      "}"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(static_cast<int>(condition))
      : "memory");
  return any != 0;
}

TW_DEVICE void named_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

TW_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// Quicker, as it orders nothing but what fence_mbarrier_init() covers.
TW_DEVICE void cluster_sync_after_init() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace tilewright::ptx
