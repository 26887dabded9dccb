// The pipeline: a ring of stages that each hold one k-block. Producers wait on a stage's empty
// barrier, and consumers on its full one.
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
  TW_DEVICE bool is_full() { return full().has_ended(parity_); }
  /// Waits until stage 0 is full. Only for a loader on its first lap.
  TW_DEVICE void wait_for_first() { all().full[0].wait(0); }

  TW_DEVICE void advance() {
    if (++slot_ == params_.shared.stages) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  /// For a loader, at its end. A CTA must outlive every arrival on its barriers.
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

/// A consumer's place in the ring. A small tile's k-block lasts no longer than its loop's
/// instructions, so uniform()'s shuffles keep ptxas from working these values out anew in each.
class ConsumerStages : public Stages {
 public:
  template <Config C>
  TW_DEVICE ConsumerStages(const Params& params, WarpTile<C> warp_tile)
      : Stages(params),
        a_(descriptor(warp_tile.row(0) * kPanelRowBytes, kSubtileBytes)),
        b_(descriptor(params.shared.a_bytes + (warp_tile.column(0) * kPanelRowBytes),
                      kSubtileBytes / 2)),
        empty_(
            uniform(ptx::address_in_cta(all().empty, warp_tile.warp & (params.shape.cluster - 1)))),
        arrives_(lane_index() == uniform(warp_tile.warp < params.shape.cluster ? 0 : -1)) {}

  /// wgmma's descriptors of the current stage, from the consumer's first subtile on.
  [[nodiscard]] TW_DEVICE Descriptor a() const { return a_.nth(slot_, params_.shared.stage_bytes); }
  [[nodiscard]] TW_DEVICE Descriptor b() const { return b_.nth(slot_, params_.shared.stage_bytes); }

  /// Arrives once for the warpgroup on the slot's empty barrier, in every CTA that loads into it.
  TW_DEVICE void release(int slot, bool condition = true) const {
    ptx::arrive_at(empty_ + (slot * sizeof(ptx::Mbarrier)), arrives_ && condition);
  }

 private:
  /// Only MN-major operands have several panels: a by subtiles, and b if it has gates and ups.
  [[nodiscard]] TW_DEVICE Descriptor descriptor(int offset, int panel_bytes) const {
    const Descriptor own(address() + offset, panel_bytes);
    return std::bit_cast<Descriptor>(uniform(std::bit_cast<int>(own)));
  }

  Descriptor a_, b_;
  std::uint32_t empty_;
  bool arrives_;
};

}  // namespace tilewright::cuda::hopper_gemm
