// A CTA's shared memory: its barriers, the ring of tiles, and the ring of stages.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tile/pipeline.cuh"
#include "ops/moe/hopper/fused/params.cuh"

namespace tilewright::cuda::fused_moe {

inline constexpr int kGatherers = 2;

template <class Element, bool Float8>
struct Config {
  using Value = Element;  ///< Of the tokens and the output.
  static constexpr bool kFloat8 = Float8;
  static constexpr int kMostRows = most_rows(Float8);
  static constexpr int kInputBytes = Float8 ? 1 : 2;
  /// The warps that bring a tile's rows: the gatherers, and under fp8 the loader of factors.
  static constexpr int kRowLoaders = kGatherers + (Float8 ? 1 : 0);
};

/// With no rows, it says that the tiles have ended, and `column` how many workers found so earlier.
struct Tile {
  Product product = kUp;
  int expert = 0;
  int row = 0, rows = 0;  ///< In sorted order.
  int column = 0;         ///< Of the product's output.
};

enum NamedBarrier : std::uint8_t { kConsumers = 1, kCounted, kOpened };

struct Barriers {
  static constexpr unsigned kTiles = 4;

  Tile tiles[kTiles];
  StageBarriers<kTiles> of_tiles;
  ptx::Mbarrier weights_full[kMaxStages], rows_full[kMaxStages], empty[kMaxStages];
  int run;  ///< The one that the consumers have drawn.

  /// For a whole warp.
  template <class C>
  TW_DEVICE void init(unsigned lane) {
    if (lane < kMaxStages) {
      weights_full[lane].init(1);
      rows_full[lane].init(32 * C::kRowLoaders);
      empty[lane].init(kConsumerWarps);
    }
    if (lane < kTiles) {
      of_tiles.full[lane].init(1);
      of_tiles.empty[lane].init(kConsumerWarps + C::kRowLoaders);
    }
    ptx::fence_mbarrier_init();
  }

  /// For one thread.
  TW_DEVICE void publish(unsigned n, const Tile& tile) {
    of_tiles.empty[n % kTiles].wait(~(n / kTiles) % 2);
    tiles[n % kTiles] = tile;
    of_tiles.full[n % kTiles].arrive();
  }

  /// For a whole warp. Waits until the CTA's n-th tile is published.
  TW_DEVICE Tile take(unsigned n) {
    of_tiles.full[n % kTiles].wait(n / kTiles % 2);
    const Tile& tile = tiles[n % kTiles];
    const Tile own{.product = static_cast<Product>(uniform(tile.product)),
                   .expert = uniform(tile.expert),
                   .row = uniform(tile.row),
                   .rows = uniform(tile.rows),
                   .column = uniform(tile.column)};
    __syncwarp();
    of_tiles.empty[n % kTiles].arrive(lane_index() == 0);
    return own;
  }
};
static_assert(sizeof(Barriers) <= SharedLayout::kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

TW_DEVICE void sync_consumers() { ptx::named_sync(kConsumers, kConsumerThreads); }

/// One role's place in the ring of stages.
class Stages {
 public:
  explicit TW_DEVICE Stages(const Params& params) : layout_(params.shared) {}

  [[nodiscard]] TW_DEVICE std::byte* start() const {
    return shared_memory() + layout_.stage(slot_);
  }
  [[nodiscard]] TW_DEVICE std::uint32_t slab(int nth) const {
    return ptx::shared_address(start()) + (nth * kSlabBytes);
  }
  [[nodiscard]] TW_DEVICE std::uint32_t rows() const { return slab(kSlabs); }
  /// What a k-block's fp8 partials are multiplied by: one for each row.
  [[nodiscard]] TW_DEVICE float* factors(int slab) const {
    return reinterpret_cast<float*>(shared_memory() + layout_.factors(slot_, slab));
  }

  TW_DEVICE ptx::Mbarrier& weights_full() const { return barriers().weights_full[slot_]; }
  TW_DEVICE ptx::Mbarrier& rows_full() const { return barriers().rows_full[slot_]; }
  TW_DEVICE void wait_until_empty() const { barriers().empty[slot_].wait(parity_ ^ 1); }
  TW_DEVICE void wait_for_weights() const { weights_full().wait(parity_); }
  TW_DEVICE void wait_for_rows() const { rows_full().wait(parity_); }
  /// Waits for the weights of the stage so many before this one.
  TW_DEVICE void wait_for_earlier_weights(int back) const {
    const bool wraps = slot_ < back;
    barriers().weights_full[slot_ - back + (wraps ? layout_.stages : 0)].wait(parity_ ^
                                                                              (wraps ? 1 : 0));
  }

  /// For each of the consumers' warps.
  TW_DEVICE void release() {
    __syncwarp();
    barriers().empty[slot_].arrive(lane_index() == 0);
    advance();
  }

  TW_DEVICE void advance() {
    if (++slot_ == layout_.stages) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  const SharedLayout& layout_;
  int slot_ = 0;
  std::uint32_t parity_ = 0;
};

}  // namespace tilewright::cuda::fused_moe
