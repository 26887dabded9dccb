// What gathered keys add to the wide main loop: entries of a list that name no key, and the largest
// logit of each row, which the softmax does not keep.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/attention/hopper/warp_rows.cuh"

namespace tilewright::cuda::hopper {

class ListedKeys {
 public:
  /// Takes a KV block's scores. `listed` has a bit for each of its rows that holds a key.
  TW_DEVICE void take(const Params& params, Accumulator<64>& scores, std::uint64_t listed) {
    if (listed != ~std::uint64_t{0}) {
      const std::uint64_t own = listed >> fragment_column(lane_index(), 0);
      scores.for_each([&](float& score, int, int i) {
        if ((own >> fragment_column(0, i) & 1) == 0) score = -INFINITY;
      });
    }
    if (params.lists.max_logits.data != nullptr) {
      scores.for_each(
          [&](float score, int half, int) { peaks_[half] = fmaxf(peaks_[half], score); });
    }
  }

  template <Config C>
  TW_DEVICE void store_max_logits(const WarpRows<C>& rows, const Rescaling& normaliser) const {
    const Strided& to = rows.params.lists.max_logits;
    if (to.data == nullptr) return;
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const float logit = max_across_row(peaks_[half]) * rows.params.scale;
      if (lane_index() % 4 == 0 && rows.exists(half)) {
        static_cast<float*>(to.data)[rows.offset_in(to, half)] =
            isnan(normaliser.factor[half]) ? NAN : logit;
      }
    }
  }

 private:
  float peaks_[2] = {-INFINITY, -INFINITY};
};

}  // namespace tilewright::cuda::hopper
