// Fills the stages with a CTA's KV blocks, one after another. A warp copies four keys of each, so
// its lanes can look up the keys of eight blocks at once. They do so eight blocks ahead.
#pragma once

#include "ops/sparse_attention/portable/key_stage.cuh"
#include "ops/sparse_attention/portable/work.cuh"

namespace tilewright::cuda::sparse {

template <int Rows, CacheLayout Layout>
class KeyFeed {
 public:
  TW_DEVICE KeyFeed(const Params& params, const Work<Rows>& work) : params_(params), work_(work) {
    look_up(0);
  }

  /// Makes one group of copies, which is empty past the last block.
  TW_DEVICE void fetch_into(KeyStage<Layout>& stage) {
    if (fetched_ < work_.blocks.size()) {
      if (fetched_ % kTogether == 0) {
        const ListedKey key = work_.resolve(pending_);
        key_ = KeyAddress<Layout>(key);
        mark_ = key.mark;
        look_up(fetched_ + kTogether);
      }
      const int lane = (fetched_ % kTogether * kWarpKeys) + (lane_index() / 8);
      stage.fetch(key_.of_lane(lane), __shfl_sync(kAllLanes, mark_, lane), params_.problem.dim,
                  params_.has_aligned_pages);
    }
    ptx::close_copy_group();
    ++fetched_;
  }

 private:
  static constexpr int kWarpKeys = 4;
  static constexpr int kTogether = 32 / kWarpKeys;

  TW_DEVICE void look_up(int first) {
    pending_ =
        work_.look_up(work_.blocks.begin + first + (lane_index() / kWarpKeys),
                      static_cast<int>(threadIdx.x / 32 * kWarpKeys) + (lane_index() % kWarpKeys));
  }

  const Params& params_;
  const Work<Rows>& work_;
  int fetched_ = 0;
  Work<Rows>::Lookup pending_;
  KeyAddress<Layout> key_;
  float mark_ = 0.0F;
};

}  // namespace tilewright::cuda::sparse
