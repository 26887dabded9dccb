// The main loop. One thread issues every MMA: for each consumer in turn, the last step's P V and
// then the next Q K. So one consumer's softmax runs beside the other's MMAs, as in ping-pong.
//
//     tensor cores   | PV0(0) QK0(1) | PV1(0) QK1(1) | PV0(1) QK0(2) | PV1(1) QK1(2) |
//     consumer 0     |               | softmax(1)    |               | softmax(2)    |
//     consumer 1     | softmax(0)    |               | softmax(1)    |               |
#pragma once

#include "cuda/tile/element.cuh"
#include "ops/attention/blackwell/storage.cuh"

namespace tilewright::cuda::blackwell {

template <Config C, class Element>
class Issuer {
 public:
  TW_DEVICE Issuer(const Params& params, Storage<C>& storage)
      : params_(params), storage_(storage) {}

  TW_DEVICE void run() {
    unsigned tiles = 0;
    for_each_tile(storage_.common.ring,
                  [&](const Tile& tile, unsigned) { issue_tile(tile, tiles++); });
    // A CTA must outlive every arrival on its barriers.
    for (ptx::Mbarrier& empty : storage_.common.q_barriers.empty) empty.wait(~tiles % 2);
    TW_NO_UNROLL for (int i = 0; i < C.stages; ++i, keys_.advance(), values_.advance()) {
      storage_.common.k_barriers.empty[keys_.slot].wait(keys_.parity ^ 1);
      storage_.common.v_barriers.empty[values_.slot].wait(values_.parity ^ 1);
    }
  }

 private:
  /// KV blocks go from the top down. A consumer skips those above its own diagonal.
  TW_DEVICE void issue_tile(const Tile& tile, unsigned n) {
    const int top = tile.kv_blocks - 1;
    int own_top[C.consumers];
    TW_UNROLL for (int c = 0; c < C.consumers; ++c) {
      own_top[c] = params_.tiling.warpgroup_tile(tile, c, C.warpgroup_rows()).kv_blocks - 1;
    }
    TW_NO_UNROLL for (int block = top; block >= -1; --block) {
      TW_UNROLL for (int c = 0; c < C.consumers; ++c) {
        if (block < top) step_pv(c, block + 1, own_top[c], tile.keys.end - tile.first_key);
        if (block == top) tcgen05::wait(storage_.common.q_barriers.full[c], n % 2);
        if (block >= 0) step_qk(c, block, own_top[c]);
      }
      if (block < top) values_.advance();
      if (block >= 0) keys_.advance();
    }
  }

  TW_DEVICE void step_qk(int c, int block, int own_top) {
    tcgen05::wait(storage_.common.k_barriers.full[keys_.slot], keys_.parity);
    if (block <= own_top) {
      tcgen05::multiply<C.dim>({.result = storage_.scores(c),
                                .a = tcgen05::k_major(storage_.common.q[c]),
                                .b = tcgen05::k_major(storage_.common.k[keys_.slot]),
                                .columns = C.keys,
                                .is_half = kIsHalf<Element>,
                                .depth = params_.problem.dim});
      tcgen05::commit(storage_.turns[c].has_scores);
    }
    tcgen05::commit(storage_.common.k_barriers.empty[keys_.slot]);
    if (block == 0) tcgen05::commit(storage_.common.q_barriers.empty[c]);
  }

  TW_DEVICE void step_pv(int c, int block, int own_top, int keys) {
    tcgen05::wait(storage_.common.v_barriers.full[values_.slot], values_.parity);
    if (block <= own_top) {
      tcgen05::wait(storage_.turns[c].has_probabilities, steps_[c]++ % 2);
      tcgen05::multiply<C.keys>({.result = storage_.output(c),
                                 .a = tcgen05::TensorOperand{storage_.scores(c)},
                                 .b = tcgen05::mn_major(storage_.common.v[values_.slot]),
                                 .columns = C.value_dim,
                                 .is_half = kIsHalf<Element>,
                                 .add = block < own_top,
                                 .depth = keys - (block * C.keys)});
      if (block == 0) tcgen05::commit(storage_.turns[c].has_output);
    }
    tcgen05::commit(storage_.common.v_barriers.empty[values_.slot]);
  }

  const Params& params_;
  Storage<C>& storage_;
  RingCursor<C.stages> keys_, values_;
  unsigned steps_[C.consumers] = {};  ///< The KV blocks that each consumer has had so far.
};

}  // namespace tilewright::cuda::blackwell
