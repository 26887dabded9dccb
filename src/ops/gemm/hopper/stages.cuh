// The ring of stages, which loaders fill and consumers empty. Each holds one block of K.
#pragma once

#include <bit>

#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

/// One role's place in the ring of stages, whose number depends on the tile's height.
class Stages {
 public:
  explicit TW_DEVICE Stages(const Params& params) : params_(params) {}

  [[nodiscard]] TW_DEVICE std::uint32_t address() const {
    return ptx::shared_address(shared_memory()) + params_.shared.stage(slot_);
  }
  [[nodiscard]] TW_DEVICE int slot() const { return slot_; }

  TW_DEVICE ptx::Mbarrier& full() { return all().full[slot_]; }
  TW_DEVICE void wait_until_empty() { all().empty[slot_].wait(parity_ ^ 1); }
  TW_DEVICE void wait_until_full() { full().wait(parity_); }
  /// For a loader, on its first lap.
  TW_DEVICE void wait_for_first() { all().full[0].wait(0); }

  TW_DEVICE void advance() {
    if (++slot_ == params_.shared.stages) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  /// For a loader, at its end. A block must outlive every arrival on its barriers.
  TW_DEVICE void wait_for_readers() {
    TW_NO_UNROLL for (int i = 0; i < params_.shared.stages; ++i) {
      wait_until_empty();
      advance();
    }
  }

 protected:
  static TW_DEVICE StageBarriers<kMaxStages>& all() { return barriers().of_stages; }

  const Params& params_;
  int slot_ = 0;
  std::uint32_t parity_ = 0;
};

/// A consumer's place in the ring. A small tile's block lasts no longer than the instructions of
/// its loop, and the shuffles here keep ptxas from working these values out anew for each.
class ConsumedStages : public Stages {
 public:
  template <Config C>
  TW_DEVICE ConsumedStages(const Params& params, Seat<C> seat)
      : Stages(params),
        a_(descriptor(seat.row(0) * kPanelRowBytes)),
        b_(descriptor(params.shared.a_bytes + (seat.column(0) * kPanelRowBytes))),
        free_(uniform(ptx::address_in_cta(all().empty, seat.warp & (params.shape.cluster - 1)))),
        speaks_(lane_index() == uniform(seat.warp < params.shape.cluster ? 0 : -1)) {}

  /// From the consumer's first piece on.
  [[nodiscard]] TW_DEVICE Descriptor a() const { return a_.nth(slot_, params_.shared.stage_bytes); }
  [[nodiscard]] TW_DEVICE Descriptor b() const { return b_.nth(slot_, params_.shared.stage_bytes); }

  /// Counts one reader for a warpgroup, in every block that loads into the slot.
  TW_DEVICE void release(int slot, bool condition = true) const {
    ptx::arrive_at(free_ + (slot * sizeof(ptx::Mbarrier)), speaks_ && condition);
  }

 private:
  [[nodiscard]] TW_DEVICE Descriptor descriptor(int offset) const {
    const Descriptor own(address() + offset, kPieceBytes);
    return std::bit_cast<Descriptor>(uniform(std::bit_cast<int>(own)));
  }

  Descriptor a_, b_;
  std::uint32_t free_;
  bool speaks_;
};

}  // namespace tilewright::cuda::hopper_gemm
