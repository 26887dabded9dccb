// The layout of a CTA's shared memory, with the barriers between producers and consumers.
#pragma once

#include <type_traits>

#include "cuda/tile/pipeline.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/float8_tiles.cuh"
#include "ops/attention/hopper/params.h"
#include "ops/attention/schedule/planner.cuh"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::hopper {

inline constexpr int kLookahead = 4;  ///< KV blocks left to load when the next tile is asked for.

/// What the ring holds in a kernel that sums up masks.
struct MappedTile : Tile {
  schedule::MaskMap map;  ///< Under Masking::kValues.
  Range seen_by_all;      ///< Under Masking::kRows.

  /// For a tile in that ring.
  static TW_DEVICE const schedule::MaskMap& map_of(const Tile& tile) {
    return static_cast<const MappedTile&>(tile).map;
  }
};

/// Carries tiles from the tile scheduler to all other warps of the cluster. It needs no `empty`
/// barriers, as it is longer than the scheduler's lead: the scheduler waits for the K loader, which
/// is at most `Stages` tiles ahead of the consumers, and they still need the tile before their
/// current one.
template <int Stages, class Item = Tile>
struct TileRing {
  static constexpr unsigned kSlots = Stages + 3 < 8 ? 8 : 16;
  static_assert(Stages + 3 < kSlots);

  Item tiles[kSlots];
  ptx::Mbarrier full[kSlots];
  ptx::Mbarrier wanted;  ///< The K loader arrives here to ask for the next tile.

  TW_DEVICE void init() {
    TW_UNROLL for (ptx::Mbarrier& barrier : full) barrier.init(1);
    wanted.init(1);
  }

  template <int Cluster>
  TW_DEVICE void publish(unsigned n, const Tile& tile) {
    if constexpr (Cluster == 1) {
      static_cast<Tile&>(tiles[n % kSlots]) = tile;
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

/// Passes P from WideConsumer's leader to its follower. Each thread reads what its counterpart
/// wrote, so the fragments need no layout.
template <Config C>
struct Mailbox {
  uint4 probabilities[C.keys / 16][kWarpgroupThreads];
  Rescaling rescaling[kWarpgroupThreads];
};

template <Config C>
struct Storage {
  using QueryTile = SharedTile<C.warpgroup_rows(), C.columns_of(C.dim)>;
  using KeyTile = SharedTile<C.keys, C.columns_of(C.dim)>;
  using ValueTile = std::conditional_t<C.multiplies_float8(), SharedTile<C.value_dim, C.keys / 2>,
                                       SharedTile<C.keys, C.value_dim>>;
  /// fp8 KV blocks as they are loaded, with two values in the place of each 16-bit one.
  template <int Dim>
  using Float8Stages = std::conditional_t<C.loads_half_panels(), HalfPanel<C.keys>,
                                          SharedTile<C.keys, Dim / 2>>[C.float8_stages];
  using OutputTile = SharedTile<16, clamp(C.staged_columns, 64, C.value_dim)>;  ///< A warp's.

  QueryTile q[C.warpgroup_tiles()];
  KeyTile k[C.stages];
  [[no_unique_address]] Optional<!C.values_in_keys, ValueTile[C.stages]> v;
  [[no_unique_address]] Optional<(C.staged_columns > 0), OutputTile[C.consumers][4]> out;
  [[no_unique_address]] Optional<C.widens() && !C.values_in_keys, Float8Stages<C.dim>> float8_k;
  [[no_unique_address]] Optional<C.reads_float8() && !C.values_in_keys, Float8Stages<C.value_dim>>
      float8_v;
  [[no_unique_address]] Optional<C.wide(), Mailbox<C>> mailbox;

  [[no_unique_address]] Optional<C.gathers(), std::uint64_t[C.stages]> listed;  ///< ListedKeys.
  schedule::Planner::Scratch planning;
  TileRing<C.stages + (C.widens() ? C.float8_stages : 0),
           std::conditional_t<C.sums_up_masks(), MappedTile, Tile>>
      ring;
  StageBarriers<C.warpgroup_tiles()> q_barriers;  ///< A stage for each warpgroup tile.
  StageBarriers<C.stages> k_barriers, v_barriers;
  [[no_unique_address]] Optional<C.reads_float8(), StageBarriers<C.float8_stages>>
      float8_k_barriers, float8_v_barriers;

  /// The tiles of Q and K are free until the first tile is published.
  TW_DEVICE auto& prefix_scratch() {
    static_assert(sizeof(schedule::PrefixSearch::Scratch) <= sizeof(q) + sizeof(k));
    return reinterpret_cast<schedule::PrefixSearch::Scratch&>(*this);
  }

  /// The pipelines that the K and V loaders fill.
  TW_DEVICE auto arriving_keys() {
    if constexpr (C.widens_in_place()) {
      return Pipeline(reinterpret_cast<Float8Tail<C.keys, C.dim>(&)[C.stages]>(k),
                      float8_k_barriers);
    } else if constexpr (C.widens()) {
      return Pipeline(float8_k, float8_k_barriers);
    } else {
      return Pipeline(k, k_barriers);
    }
  }
  TW_DEVICE auto arriving_values() {
    if constexpr (C.reads_float8()) {
      return Pipeline(float8_v, float8_v_barriers);
    } else {
      return Pipeline(v, v_barriers);
    }
  }

  TW_DEVICE void init_barriers() {
    constexpr int kConvertingWarps = 4;
    constexpr int kKeyReaders = C.values_in_keys ? C.consumers : C.warpgroup_tiles();
    ring.init();
    q_barriers.init(/*writers=*/C.loading_lanes(), /*readers=*/C.tcgen05 ? 5 : 4);
    constexpr int kGatherers = kWarpgroupThreads + kConvertingWarps;  // For keys, and for `listed`.
    k_barriers.init(C.gathers()  ? kGatherers
                    : C.widens() ? kConvertingWarps
                                 : C.loading_lanes(),
                    kKeyReaders * C.cluster);
    v_barriers.init(C.reads_float8() ? kConvertingWarps : C.loading_lanes(),
                    C.consumers * C.cluster);
    if constexpr (C.reads_float8()) {
      float8_k_barriers.init(C.loading_lanes(),
                             C.widens_in_place() ? C.consumers : kConvertingWarps);
      float8_v_barriers.init(C.loading_lanes(), kConvertingWarps);
    }
    ptx::fence_mbarrier_init();
  }
};

template <class Ring, class Body>
TW_DEVICE void for_each_tile(Ring& ring, Body body) {
  for (unsigned n = 0;; ++n) {
    Tile& tile = ring.wait(n);
    if (tile.kv_blocks == 0) return;
    body(tile, n);
  }
}

/// Moves one KV block between two pipelines, of which each warp does its part with convert().
template <class From, class To, class Convert>
TW_DEVICE void convert_stage(From& from, To& to, Convert convert) {
  const auto& source = from.wait_until_full();
  convert(source, to.wait_until_empty());
  ptx::fence_async_proxy();
  __syncwarp();
  from.template release<1>(/*warp=*/0);  // Every warp arrives, each as one reader.
  to.full().arrive(lane_index() == 0);
  to.advance();
}

/// This CTA's rank in its cluster.
template <Config C>
TW_DEVICE int cta_rank() {
  return static_cast<int>(blockIdx.x % C.cluster);
}

}  // namespace tilewright::cuda::hopper
