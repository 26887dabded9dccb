// The layout of a CTA's shared memory, with the barriers between producers and consumers.
#pragma once

#include <type_traits>

#include "cuda/tile/pipeline.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/params.h"
#include "ops/attention/schedule/planner.cuh"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::hopper {

/// Carries tiles from the tile scheduler to all other warps of the cluster. It needs no `empty`
/// barriers, as it is longer than the scheduler's lead: the scheduler waits for the K loader, which
/// is at most `stages` tiles ahead of the consumers, and they still need the tile before their
/// current one.
struct TileRing {
  static constexpr unsigned kSlots = 8;
  static constexpr int kLookahead = 4;  ///< KV blocks left to load when the next tile is asked for.

  Tile tiles[kSlots];
  ptx::Mbarrier full[kSlots];
  ptx::Mbarrier wanted;  ///< The K loader arrives here to ask for the next tile.

  TW_DEVICE void init() {
    TW_UNROLL for (ptx::Mbarrier& barrier : full) barrier.init(1);
    wanted.init(1);
  }

  template <int Cluster>
  TW_DEVICE void publish(unsigned n, const Tile& tile) {
    if constexpr (Cluster == 1) {
      tiles[n % kSlots] = tile;
      full[n % kSlots].arrive();
    } else {
      int4 words[sizeof(Tile) / sizeof(int4)];
      memcpy(words, &tile, sizeof(Tile));
      TW_UNROLL for (int rank = 0; rank < Cluster; ++rank) {
        full[n % kSlots].send_to_cta(rank, &tiles[n % kSlots], words);
      }
    }
  }

  /// The cluster's n-th tile.
  TW_DEVICE Tile& wait(unsigned n) {
    full[n % kSlots].wait(n / kSlots % 2);
    return tiles[n % kSlots];
  }
};

enum class Side : std::uint8_t { kKeys, kValues };

/// Stands for a member that a kernel does without.
template <class Member>
struct Absent {};

template <bool Needed, class Member>
using Optional = std::conditional_t<Needed, Member, Absent<Member>>;

/// fp8 KV blocks as they are loaded, with two values in the place of each 16-bit one.
template <Config C>
struct Float8Tiles {
  SharedTile<C.keys, C.dim / 2> k[C.stages];
  SharedTile<C.keys, C.value_dim / 2> v[C.stages];
};

/// An fp8 KV block in the last panels of the stage in which it will be widened.
template <Config C>
struct Float8Tail {
  using Block = SharedTile<C.keys, C.dim / 2>;
  static constexpr int kFreePanels = SharedTile<C.keys, C.dim>::kPanels - Block::kPanels;
  static constexpr int kPanels = Block::kPanels, kPanelBytes = Block::kPanelBytes;
  static constexpr int kBytes = Block::kBytes;

  SharedTile<C.keys, kFreePanels * kPanelColumns> free;
  Block block;

  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return block.address(); }
  static TW_DEVICE int offset(int row, int column) { return Block::offset(row, column); }
};

/// Passes P from WideConsumer's leader to its follower. Each thread reads what its counterpart
/// wrote, so the fragments need no layout.
template <Config C>
struct Mailbox {
  uint4 probabilities[C.keys / 16][kWarpgroupThreads];
  Rescaling rescaling[kWarpgroupThreads];
};

template <Config C>
struct Storage {
  static_assert(((C.widens() ? 2 : 1) * C.stages) + 3 < TileRing::kSlots);

  using QueryTile = SharedTile<C.warpgroup_rows(), C.dim>;
  using KeyTile = SharedTile<C.keys, C.dim>;
  using ValueTile = SharedTile<C.keys, C.value_dim>;
  using OutputTile = SharedTile<16, clamp(C.staged_columns, 64, C.value_dim)>;  ///< A warp's.

  QueryTile q[C.warpgroup_tiles()];
  KeyTile k[C.stages];
  [[no_unique_address]] Optional<!C.values_in_keys, ValueTile[C.stages]> v;
  [[no_unique_address]] Optional<(C.staged_columns > 0), OutputTile[C.consumers][4]> out;
  [[no_unique_address]] Optional<C.widens() && !C.widens_in_place(), Float8Tiles<C>> float8;
  [[no_unique_address]] Optional<C.wide(), Mailbox<C>> mailbox;

  schedule::Planner::Scratch planning;
  TileRing ring;
  StageBarriers<C.warpgroup_tiles()> q_barriers;  ///< A stage for each warpgroup tile.
  StageBarriers<C.stages> k_barriers, v_barriers;
  [[no_unique_address]] Optional<C.widens(), StageBarriers<C.stages>> float8_k_barriers,
      float8_v_barriers;

  /// The pipelines that the K and V loaders fill.
  TW_DEVICE auto arriving_keys() {
    if constexpr (C.widens_in_place()) {
      static_assert(sizeof(Float8Tail<C>) == sizeof(KeyTile));
      return Pipeline(reinterpret_cast<Float8Tail<C>(&)[C.stages]>(k), float8_k_barriers);
    } else if constexpr (C.widens()) {
      return Pipeline(float8.k, float8_k_barriers);
    } else {
      return Pipeline(k, k_barriers);
    }
  }
  TW_DEVICE auto arriving_values() {
    if constexpr (C.widens()) {
      return Pipeline(float8.v, float8_v_barriers);
    } else {
      return Pipeline(v, v_barriers);
    }
  }

  TW_DEVICE void init_barriers() {
    constexpr int kWideningWarps = 4;
    constexpr int kWriters = C.widens() ? kWideningWarps : C.loading_lanes();
    constexpr int kKeyReaders = C.values_in_keys ? C.consumers : C.warpgroup_tiles();
    ring.init();
    q_barriers.init(/*writers=*/C.loading_lanes(), /*readers=*/C.tcgen05 ? 5 : 4);
    k_barriers.init(kWriters, kKeyReaders * C.cluster);
    v_barriers.init(kWriters, C.consumers * C.cluster);
    if constexpr (C.widens()) {
      float8_k_barriers.init(C.loading_lanes(), C.widens_in_place() ? C.consumers : kWideningWarps);
      float8_v_barriers.init(C.loading_lanes(), kWideningWarps);
    }
    ptx::fence_mbarrier_init();
  }
};

template <class Body>
TW_DEVICE void for_each_tile(TileRing& ring, Body body) {
  for (unsigned n = 0;; ++n) {
    Tile& tile = ring.wait(n);
    if (tile.kv_blocks == 0) return;
    body(tile, n);
  }
}

/// This CTA's rank in its cluster.
template <Config C>
TW_DEVICE int cta_rank() {
  return static_cast<int>(blockIdx.x % C.cluster);
}

}  // namespace tilewright::cuda::hopper
