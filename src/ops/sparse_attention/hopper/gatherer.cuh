// The loader that makes attention's wide main loop sparse. It is a warpgroup, and each of its warps
// gathers 16 keys of a KV block, four at a time.
//
// A stage is held from its load to its P V, and there are only two. So little may be left to do
// once one is free: slots are read three KV blocks ahead, fp8 keys are prefetched into L2 one
// ahead, and the first of them already wait in registers.
//
// Two CTAs with different heads of one query can form a cluster. Each then gathers half of a warp's
// keys, and copies them to the other.
#pragma once

#include <cstdint>

#include "cuda/ptx/dsmem.cuh"
#include "ops/attention/hopper/paged_loader.cuh"
#include "ops/attention/hopper/prefetch.cuh"
#include "ops/sparse_attention/hopper/key_loader.cuh"
#include "ops/sparse_attention/problem.h"

namespace tilewright::cuda::hopper {

struct SparseParams : Params {
  KeyLists key_lists[2];
  int second_start = 0;  ///< The key at which the second list starts, in a KV block of its own.
};

template <Config C, class Element, CacheLayout Layout>
class Gatherer {
 public:
  TW_DEVICE Gatherer(const SparseParams& params, Storage<C>& storage)
      : params_(params), storage_(storage), keys_(storage.k, storage.k_barriers) {}

  TW_DEVICE void run() {
    ptx::pdl_wait();
    for_each_tile(storage_.ring, [&](Tile& tile, unsigned) { gather(tile); });
  }

 private:
  static constexpr bool kCoded = Layout != CacheLayout::kPlain;
  static constexpr int kWarpKeys = 16;
  static constexpr int kOwnKeys = kWarpKeys / C.cluster;
  static constexpr int kSteps = kOwnKeys / 4;
  static constexpr int kAhead = 2;  ///< Steps whose fp8 keys are on their way to registers.
  static_assert(C.keys == 4 * kWarpKeys);

  static_assert(kCoded || C.cluster == 1, "plain keys are quicker to gather twice");

  /// The warp's part of a KV block. Lane i has its key i % 16.
  using Block = sparse::KeyAddress<Layout>;

  static TW_DEVICE int warp() { return static_cast<int>(threadIdx.x / 32 % 4); }
  static TW_DEVICE int first_own_key() { return cta_rank<C>() * kOwnKeys; }
  static TW_DEVICE int key_of(int step) {
    return first_own_key() + (4 * step) + (lane_index() / 8);
  }
  static TW_DEVICE int row_of(int step) { return (warp() * kWarpKeys) + key_of(step); }
  [[nodiscard]] TW_DEVICE const KeyLists& lists_at(int key) const {
    return params_.key_lists[key >= params_.second_start ? 1 : 0];
  }

  TW_DEVICE void gather(Tile& tile) {
    const int query = tile.request_index;
    const int lengths[2] = {params_.key_lists[0].length(query), params_.key_lists[1].length(query)};
    bool is_wrong = lengths[0] < 0 || lengths[1] < 0;
    const int lowest = tile.first_key;
    const auto entry_of = [&](int key) {
      return key - (key >= params_.second_start ? params_.second_start : 0) + (warp() * kWarpKeys) +
             (lane_index() % kWarpKeys);
    };
    const auto look_up = [&](int key) {
      const KeyLists& lists = lists_at(max(key, 0));
      return PendingIndex(lists.slots, query, clamp(entry_of(key), 0, lists.width - 1));
    };
    const auto slot_of = [&](int key, PendingIndex index) {
      const int slot = index.value(lists_at(key).slots);
      const int length = key >= params_.second_start ? lengths[1] : lengths[0];
      return key >= lowest && entry_of(key) < length ? slot : -1;
    };
    const auto resolve = [&](int key, int slot) {
      const auto listed = sparse::ListedKey::in(lists_at(key).cache, slot);
      is_wrong |= isnan(listed.mark);
      const Block block(listed);
      if constexpr (kCoded) prefetch(block);
      return block;
    };

    int key = lowest + ((tile.kv_blocks - 1) * C.keys);
    const int near_end = lowest + ((min(tile.kv_blocks, kLookahead) - 1) * C.keys);
    const PendingIndex first = look_up(key), second = look_up(key - C.keys);
    PendingIndex pending = look_up(key - (2 * C.keys));
    int next_slot = slot_of(key - C.keys, second);
    Block block = resolve(key, slot_of(key, first));
    if constexpr (kCoded) {
      TW_UNROLL for (int step = 0; step < kAhead; ++step) loaders_[step].start(
          block.of_lane(key_of(step)));
    }
    TW_NO_UNROLL for (; key >= lowest; key -= C.keys) {
      storage_.ring.wanted.arrive(key == near_end && threadIdx.x % kWarpgroupThreads == 0);
      const Block next = resolve(key - C.keys, next_slot);
      fill_stage(block, next, [&] {
        poison(tile, is_wrong);
        next_slot = slot_of(key - (2 * C.keys), pending);
        pending = look_up(key - (3 * C.keys));
      });
      block = next;
    }
  }

  /// ptxas puts all loads on one scoreboard, so the first use of a key waits for every earlier
  /// load. `look_ahead` therefore runs after it.
  template <class LookAhead>
  TW_DEVICE void fill_stage(const Block& block, const Block& next, LookAhead look_ahead) {
    auto& stage = keys_.wait_until_empty();
    if constexpr (kCoded) {
      TW_NO_UNROLL for (int first = 0; first < kSteps; first += kAhead) {
        const Block later = first + kAhead < kSteps ? block : next;
        TW_UNROLL for (int i = 0; i < kAhead; ++i) {
          loaders_[i].finish(stage, row_of(first + i));
          if (first + i == 0) look_ahead();
          loaders_[i].start(later.of_lane(key_of((first + i + kAhead) % kSteps)));
          __syncwarp();  // Or ptxas would hold those loads back until both steps are stored.
        }
      }
      ptx::fence_async_proxy();
      keys_.full().arrive();
    } else {
      look_ahead();
      TW_UNROLL for (int step = 0; step < kSteps; ++step)
          copy(block.of_lane(key_of(step)), stage, row_of(step));
      keys_.full().arrive_after_copies();
    }
    if constexpr (C.cluster > 1) send_own_keys(stage);
    const unsigned listed = __ballot_sync(kAllLanes, block.exists());
    if (lane_index() == 0) {
      reinterpret_cast<std::uint16_t*>(&storage_.listed[&stage - storage_.k])[warp()] = listed;
      C.cluster == 1 ? keys_.full().arrive()
                     : keys_.full().arrive_expecting(stage.kPanels * kOwnKeys * kPanelRowBytes);
    }
    __syncwarp();
    keys_.advance();
  }

  /// Starts to copy the thread's part of a plain key. Columns past its dim are zeros.
  template <class Stage>
  TW_DEVICE void copy(const Block& key, Stage& stage, int row) const {
    const int column = sparse::own_column();
    ptx::copy_async_strided<Stage::kPanels, Stage::kPanelBytes, kPanelRowBytes>(
        stage.address() + Stage::offset(row, column), key.start() + (2 * column),
        key.exists() ? (params_.problem.dim - column + kPanelColumns - 1) / kPanelColumns : 0);
  }

  template <class Stage>
  TW_DEVICE void send_own_keys(const Stage& stage) {
    __syncwarp();
    const std::byte* rows =
        stage.bytes + Stage::offset((uniform(warp()) * kWarpKeys) + first_own_key(), 0);
    if (ptx::elect()) {
      TW_UNROLL for (int panel = 0; panel < Stage::kPanels; ++panel) {
        ptx::copy_to_cta(1 - cta_rank<C>(), rows + (panel * Stage::kPanelBytes),
                         kOwnKeys * kPanelRowBytes, keys_.full());
      }
    }
    __syncwarp();
  }

  /// Two lanes share a key, and take its cache lines in turn.
  TW_DEVICE void prefetch(const Block& key) const {
    constexpr int kBytes = static_cast<int>(format_of(Layout).codes_at(1));
    if (key.exists() && lane_index() % kWarpKeys / kOwnKeys == cta_rank<C>()) {
      if constexpr (Block::kScalesLieApart) ptx::prefetch(key.scales());
      TW_UNROLL for (int at = 0; at < kBytes + kCacheLine - 1; at += 2 * kCacheLine) {
        ptx::prefetch(key.start() + min(at + (lane_index() / kWarpKeys * kCacheLine), kBytes - 1));
      }
    }
    __syncwarp();
  }

  const SparseParams& params_;
  Storage<C>& storage_;
  Pipeline<typename Storage<C>::KeyTile, C.stages> keys_;
  Optional<kCoded, sparse::KeyLoader<Element, Layout>[kAhead]> loaders_;
};

}  // namespace tilewright::cuda::hopper
