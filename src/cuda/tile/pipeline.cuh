// How the producers and consumers of a warp-specialised kernel wait for each other.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace tilewright::cuda {

/// A place in a ring of slots. The parity flips on each lap.
template <int Slots>
struct RingCursor {
  int slot = 0;
  std::uint32_t parity = 0;

  TW_DEVICE void advance() {
    if (++slot == Slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

/// Guards a ring of buffers: a slot is `full` once loaded, and `empty` once all have read it.
template <int Stages>
struct StageBarriers {
  ptx::Mbarrier full[Stages];
  ptx::Mbarrier empty[Stages];

  TW_DEVICE void init(int writers, int readers) {
    TW_UNROLL for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }
};

/// One role's end of a ring of buffers.
template <class Buffer, int Stages>
class Pipeline {
 public:
  TW_DEVICE Pipeline(Buffer (&buffers)[Stages], StageBarriers<Stages>& barriers)
      : buffers_(buffers), barriers_(barriers) {}

  /// The producer waits for an empty buffer, starts loads that count on full(), and advances.
  TW_DEVICE Buffer& wait_until_empty() {
    barriers_.empty[cursor_.slot].wait(cursor_.parity ^ 1);
    return buffers_[cursor_.slot];
  }
  TW_DEVICE ptx::Mbarrier& full() { return barriers_.full[cursor_.slot]; }
  TW_DEVICE void advance() { cursor_.advance(); }

  /// Lets a producer keep just one load in flight.
  TW_DEVICE void wait_for_last_load() {
    const bool wrapped = cursor_.slot == 0;
    barriers_.full[wrapped ? Stages - 1 : cursor_.slot - 1].wait(cursor_.parity ^ wrapped);
  }

  /// A consumer waits for a full buffer, reads it, and releases it.
  TW_DEVICE const Buffer& wait_until_full() {
    full().wait(cursor_.parity);
    return buffers_[cursor_.slot];
  }

  /// Counts one reader for a warpgroup, in every CTA that multicasts into the buffer.
  template <int Cluster>
  TW_DEVICE void release(int warp) {
    const bool arrives = lane_index() == 0 && warp < Cluster;
    if constexpr (Cluster == 1) {
      barriers_.empty[cursor_.slot].arrive(arrives);
    } else {
      barriers_.empty[cursor_.slot].arrive_in_cta(warp % Cluster, arrives);
    }
    advance();
  }

 private:
  Buffer (&buffers_)[Stages];
  StageBarriers<Stages>& barriers_;
  RingCursor<Stages> cursor_;
};

/// Ping-pong scheduling, for any number of warpgroups: they use the tensor cores in a fixed
/// rotation, so that one's MMAs run beside another's softmax. Left alone, they would multiply at
/// the same time. All must wait() and pass() equally often.
template <int Groups>
class PingPong {
 public:
  explicit TW_DEVICE PingPong(int group) : group_(group) {
    if (group == Groups - 1) pass();
  }

  TW_DEVICE void wait() {
    if constexpr (Groups > 1) ptx::named_sync(kFirstBarrier + group_, 2 * kWarpgroupThreads);
  }
  TW_DEVICE void pass() {
    const int next = group_ + 1 == Groups ? 0 : group_ + 1;
    if constexpr (Groups > 1) ptx::named_arrive(kFirstBarrier + next, 2 * kWarpgroupThreads);
  }

  /// Gathers this group's four warps.
  TW_DEVICE void sync_group() {
    ptx::named_sync(kFirstBarrier + Groups + group_, kWarpgroupThreads);
  }

  /// Takes up the last pass, so that no barrier is left half full.
  TW_DEVICE void close() {
    if (group_ == 0) wait();
  }

 private:
  static constexpr int kFirstBarrier = 1;

  int group_;
};

}  // namespace tilewright::cuda
