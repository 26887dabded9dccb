// A consumer is a warpgroup that owns 128 query rows. It turns each KV block's scores into
// probabilities where they lie, and stores the tile's output. A warp's 32 rows are two fragments,
// which go through the very masks, softmax and epilogue of the Hopper kernel.
#pragma once

#include "ops/attention/blackwell/storage.cuh"
#include "ops/attention/hopper/epilogue.cuh"
#include "ops/attention/hopper/warp_rows.cuh"

namespace tilewright::cuda::blackwell {

template <Config C, class Element, class Softmax>
class Consumer {
 public:
  TW_DEVICE Consumer(const Params& params, Storage<C>& storage, int index, int warp)
      : params_(params), storage_(storage), index_(index), warp_(warp) {}

  TW_DEVICE void run() {
    for_each_tile(storage_.common.ring, [&](const Tile& tile, unsigned n) {
      // It never reads Q. But it must hold the loader back, or tiles in which it has no rows could
      // pass it by, and be overwritten in the ring before it has seen them.
      storage_.common.q_barriers.full[index_].wait(n % 2);
      __syncwarp();
      storage_.common.q_barriers.empty[index_].arrive(lane_index() == 0);

      const auto own = params_.tiling.warpgroup_tile(tile, index_, C.warpgroup_rows());
      const int kv_blocks = uniform(own.kv_blocks);
      if (kv_blocks == 0) return;
      take_kv_block</*Top=*/true>(tile, own, kv_blocks - 1);
      TW_NO_UNROLL for (int block = kv_blocks - 2; block >= 0; --block) {
        take_kv_block</*Top=*/false>(tile, own, block);
      }
      store_output(tile, own);
    });
    Epilogue::finish();
  }

 private:
  using Epilogue = hopper::Epilogue<C, Element>;

  /// The output stays in tensor memory. The softmax touches it only when a probability outgrows
  /// its type, and may: no P V runs between this consumer's wait and its hand-over.
  template <bool Top>
  TW_DEVICE void take_kv_block(const Tile& tile, const schedule::WarpgroupTile& own, int block) {
    tcgen05::wait(storage_.turns[index_].has_scores, steps_++ % 2);
    TW_UNROLL for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
      const int lane = tcgen05::fragment_lane(fragment);
      const hopper::WarpRows<C> rows{params_, tile, own.first_row + lane};
      const tcgen05::Address place = storage_.scores(index_).at(lane, 0);
      Accumulator<C.keys> scores;
      FragmentA<C.keys> probabilities;
      tcgen05::load(scores, place);
      rows.to_logits(scores, tile.first_key + (block * C.keys), own.unmasked);
      if constexpr (Top) {
        softmax_[fragment].start(scores, rows.exponent_scale, probabilities);
      } else {
        const tcgen05::ResidentAccumulator<C.value_dim> output{storage_.output(index_).at(lane, 0)};
        softmax_[fragment].update(scores, rows.exponent_scale, probabilities, output);
      }
      tcgen05::store(probabilities, place);
    }
    tcgen05::hand_over(storage_.turns[index_].has_probabilities);
  }

  TW_DEVICE void store_output(const Tile& tile, const schedule::WarpgroupTile& own) {
    tcgen05::wait(storage_.turns[index_].has_output, outputs_++ % 2);
    TW_UNROLL for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
      const int lane = tcgen05::fragment_lane(fragment);
      const hopper::WarpRows<C> rows{params_, tile, own.first_row + lane};
      Accumulator<C.value_dim> output;
      tcgen05::load(output, storage_.output(index_).at(lane, 0));
      Epilogue::store(rows, output, rows.close(softmax_[fragment]), storage_.common, index_, warp_);
    }
  }

  const Params& params_;
  Storage<C>& storage_;
  const int index_;
  const int warp_;
  unsigned steps_ = 0, outputs_ = 0;  ///< So far. They give the barriers' parities.
  Softmax softmax_[tcgen05::kFragments]{};
};

}  // namespace tilewright::cuda::blackwell
