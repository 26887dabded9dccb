// What a Blackwell CTA holds besides the Hopper kernel's tiles: its tensor memory, and the barriers
// between the issuer and each consumer. At head dim 128, the columns hold:
//
//     0          64         128        192        256               384               512
//     | scores of consumer 0 | scores of consumer 1 | output of consumer 0 | output of consumer 1 |
//     | then P   |           | then P   |
#pragma once

#include "cuda/tile/tensor_memory.cuh"
#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::blackwell {

using hopper::Config;
using hopper::Params;
using hopper::Tile;

template <Config C>
struct Storage {
  static_assert(C.consumers * (C.keys + C.value_dim) <= tcgen05::kColumns);

  hopper::Storage<C> common;  ///< Not a base: nvcc 13.0 runs out of memory on that.

  /// The issuer and a consumer take turns at its columns, so none of these needs an `empty` twin.
  struct Turns {
    ptx::Mbarrier has_scores;         ///< Q K has ended, and so has the P V before it.
    ptx::Mbarrier has_probabilities;  ///< And the output is rescaled or, at a tile's start, stored.
    ptx::Mbarrier has_output;         ///< A tile's last P V has ended.
  } turns[C.consumers];
  tcgen05::Allocation<tcgen05::kColumns> allocation;

  TW_DEVICE void init_barriers() {
    TW_UNROLL for (Turns& each : turns) {
      each.has_scores.init(1);
      each.has_probabilities.init(4);
      each.has_output.init(1);
    }
    common.init_barriers();
  }

  [[nodiscard]] TW_DEVICE tcgen05::Address scores(int consumer) const {
    return allocation.first().at(0, consumer * C.keys);
  }
  [[nodiscard]] TW_DEVICE tcgen05::Address output(int consumer) const {
    return scores(C.consumers).at(0, consumer * C.value_dim);
  }
};

}  // namespace tilewright::cuda::blackwell
