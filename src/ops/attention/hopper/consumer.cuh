// The main loop. A consumer is a warpgroup that owns 64 query rows, its warpgroup tile. Consumers
// ping-pong on the tensor cores: one issues a KV block's Q K and the previous KV block's P V, and
// then does its softmax while the others issue theirs.
//
//     consumer 0   | QK(1) PV(0) | softmax(1)  | QK(2) PV(1) | softmax(2)  |
//     consumer 1   | softmax(0)  | QK(1) PV(0) | softmax(1)  | QK(2) PV(1) |
//
// So a KV block's P V is issued one step late, and is the pending PV until then. As a rule there is
// no intra-warpgroup overlap: a consumer waits for both GEMMs before its softmax. For each tile:
//
//     top_kv_block()     Q K of the highest KV block, perhaps with the last tile's pending PV
//     next_kv_block()    Q K of each lower KV block, with the pending PV
//     then the last P V, alone if no tile follows at once, and the epilogue
#pragma once

#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/float8_softmax.cuh"
#include "ops/attention/hopper/epilogue.cuh"
#include "ops/attention/hopper/half_queries.cuh"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/hopper/warp_rows.cuh"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::hopper {

template <Config C, class Element, class Loader>
class Consumer {
 public:
  TW_DEVICE Consumer(const Params& params, Storage<C>& storage, int index, int warp)
      : params_(params),
        storage_(storage),
        index_(index),
        warp_(warp),
        keys_(storage.k, storage.k_barriers),
        values_(storage.v, storage.v_barriers),
        ping_pong_(index),
        queries_(storage.q[index]) {}

  TW_DEVICE void run() {
    if constexpr (kFloat8) output_ = {};
    bool begun = false;  // Whether the top KV block was issued with the previous tile's last P V.
    for (open_tile(); !ended_;) {
      if (!begun) {
        skip_kv_blocks();
        if (kv_blocks_left_ == 0) {
          skip_queries();
          open_tile();
          continue;
        }
        top_kv_block</*WithPv=*/false>();
      }
      TW_NO_UNROLL while (kv_blocks_left_ > 0) next_kv_block();

      const WarpRows<C> done = rows();
      const Rescaling normaliser = done.close(softmax_);
      open_tile();  // Now only `done`, the output and the pending PV belong to the old tile.
      begun = C.overlaps_tiles && !ended_ && skipped_ == 0;
      if (begun) {
        top_kv_block</*WithPv=*/true>();
      } else {
        issue_pv(/*ends_tile=*/true);
        finish_pv();
      }
      Epilogue<C, Element>::store(done, output_, normaliser, storage_, index_, warp_);
      if constexpr (kFloat8) output_ = {};
      // Without this, ptxas takes the whole loop to be divergent, and uses no uniform registers.
      __syncwarp();
    }
    ping_pong_.close();
    Epilogue<C, Element>::finish();
  }

 private:
  static constexpr bool kFloat8 = C.multiplies_float8();
  using Operand = OperandOf<C, Element>;
  static constexpr bool kHoldsAllQueries = C.held_columns == C.dim;

  /// The KV block whose P V has yet to be issued. A top one overwrites the output; later ones add.
  enum class PendingPv : std::uint8_t { kNarrowTop, kTop, kLater };

  /// A tile's first step, on its highest KV block. WithPv also issues the previous tile's last P V.
  template <bool WithPv>
  TW_DEVICE void top_kv_block() {
    storage_.q_barriers.full[index_].wait(tile_number_ % 2);
    if constexpr (kConvertsQueries<C, Element>) {
      if (has_rows()) half_queries_.convert(storage_.q[index_], params_.problem.q.dtype, warp_);
      ping_pong_.sync_group();
    }
    queries_.load(warp_);
    if constexpr (kHoldsAllQueries) release_queries(true);

    const auto process = [&](auto scores, PendingPv pending) {
      const WarpRows<C> own = rows();
      run_gemms<WithPv>(scores, /*top=*/true);
      if constexpr (WithPv) finish_pv();
      if (has_rows()) {
        to_logits(own, scores);
        softmax_.start(scores, own.exponent_scale, probabilities_);
      }
      pending_pv_ = pending;
    };
    if constexpr (C.trims) {
      if (narrow_) return process(Accumulator<C.keys / 2>(), PendingPv::kNarrowTop);
    }
    process(Accumulator<C.keys>(), PendingPv::kTop);
  }

  TW_DEVICE void next_kv_block() {
    Accumulator<C.keys> scores;
    const WarpRows<C> own = rows();
    run_gemms</*WithPv=*/true>(scores, /*top=*/false);
    if (C.overlaps_pv && own.at_most_caps(key_, unmasked_)) {
      own.cap(scores);
      if constexpr (kFloat8) softmax_.measure(scores, own.exponent_scale, output_);
      finish_pv();
      softmax_.update(scores, own.exponent_scale, probabilities_, output_);
    } else {
      finish_pv();
      if (has_rows()) {
        to_logits(own, scores);
        if constexpr (kFloat8) softmax_.measure(scores, own.exponent_scale, output_);
        softmax_.update(scores, own.exponent_scale, probabilities_, output_);
      }
    }
    pending_pv_ = PendingPv::kLater;
  }

  template <int Keys>
  TW_DEVICE void to_logits(const WarpRows<C>& own, Accumulator<Keys>& scores) const {
    if constexpr (C.widens()) half_queries_.restore(scores);
    own.to_logits(scores, key_, unmasked_);
  }

  /// One ping-pong step: computes the next KV block's scores, and issues the pending PV.
  template <bool WithPv, int Keys>
  TW_DEVICE void run_gemms(Accumulator<Keys>& scores, bool top) {
    --kv_blocks_left_;
    key_ -= C.keys;
    if (C.sums_up_masks() && rule_.shaping == Shaping::kLogits) [[unlikely]] {
      const Tile& tile = rows().tile;
      key_ = uniform(tile.masking == Masking::kValues ? MappedTile::map_of(tile).at_or_below(key_)
                                                      : key_);
    }
    const auto& keys = keys_.wait_until_full();
    Loader::fence_loads(params_, top);
    ping_pong_.wait();
    queries_.template times_transposed<Operand, C.widest_mma()>(keys, scores);
    // At a top KV block, the pending PV is the last of the previous tile.
    if constexpr (WithPv) issue_pv(/*ends_tile=*/top);
    ping_pong_.pass();

    finish<(WithPv ? 1 : 0)>(scores);
    keys_.template release<C.cluster>(warp_);
    if constexpr (!kHoldsAllQueries) release_queries(kv_blocks_left_ == 0);
  }

  TW_DEVICE void issue_pv(bool ends_tile) {
    const auto& values = values_.wait_until_full();
    Loader::fence_loads(params_, ends_tile || pending_pv_ != PendingPv::kLater);
    const bool halved = C.trims && pending_pv_ == PendingPv::kNarrowTop;
    if constexpr (kFloat8) {
      ptx::discard(product_.values);
      multiply<Operand>(probabilities_, values, product_, /*add=*/false, halved);
    } else {
      multiply<Operand, C.widest_mma()>(probabilities_, values, output_,
                                        pending_pv_ == PendingPv::kLater, halved);
    }
  }

  TW_DEVICE void finish_pv() {
    finish<0>(kFloat8 ? product_ : output_);
    ptx::pin(probabilities_.pairs);
    values_.template release<C.cluster>(warp_);
    if constexpr (kFloat8) softmax_.promote(product_, output_);
  }

  TW_DEVICE void open_tile() {
    const Tile& tile = storage_.ring.wait(++tile_number_);
    const int tile_kv_blocks = uniform(tile.kv_blocks);
    ended_ = tile_kv_blocks == 0;
    if (ended_) return;
    const schedule::WarpgroupTile own =
        params_.tiling.warpgroup_tile(tile, warpgroup_tile_number());
    // Where a mask skips KV blocks, every consumer with rows walks all the others.
    const bool is_mapped = C.sums_up_masks() && tile.masking == Masking::kValues;
    const int gaps = is_mapped ? MappedTile::map_of(tile).skipped_keys() : 0;
    kv_blocks_left_ = uniform(gaps > 0 && own.kv_blocks > 0 ? tile_kv_blocks : own.kv_blocks);
    skipped_ = tile_kv_blocks - kv_blocks_left_;
    key_ = uniform(tile.first_key + gaps) + (kv_blocks_left_ * C.keys);
    narrow_ = uniform(own.narrow);
    rule_ = LogitRule::of<C>(params_, tile);
    unmasked_ = {.begin = uniform(own.unmasked.begin), .end = uniform(own.unmasked.end)};
    has_rows_ = uniform(rows().first_row < params_.tiling.rows_of(tile.request));
    // Pass the first skipped step now, or the other consumers would wait for our epilogue.
    if (skipped_ > 0) pass_ping_pong();
  }

  /// KV blocks above this consumer's diagonal need no GEMM, but must still be released, and the
  /// ping-pong passed on.
  TW_DEVICE void skip_kv_blocks() {
    TW_NO_UNROLL for (int kv_block = 0; kv_block < skipped_; ++kv_block) {
      if (kv_block > 0) pass_ping_pong();  // open_tile() passed the first.
      keys_.wait_until_full();
      values_.wait_until_full();
      // All four warps must see `full` before the release, or a slow one could miss that phase.
      ping_pong_.sync_group();
      keys_.template release<C.cluster>(warp_);
      values_.template release<C.cluster>(warp_);
    }
  }

  TW_DEVICE void pass_ping_pong() {
    ping_pong_.wait();
    ping_pong_.pass();
  }

  TW_DEVICE void skip_queries() {
    storage_.q_barriers.full[index_].wait(tile_number_ % 2);
    release_queries(true);
  }

  TW_DEVICE void release_queries(bool condition) {
    storage_.q_barriers.empty[index_].arrive(condition && lane_index() == 0);
  }

  /// Whether this warp has rows. In decode most have none: they join each wgmma, but skip the rest.
  [[nodiscard]] TW_DEVICE bool has_rows() const {
    return C.transport == Transport::kTma || kFloat8 || has_rows_;
  }

  [[nodiscard]] TW_DEVICE int warpgroup_tile_number() const {
    return schedule::warpgroup_tile_index(index_, cta_rank<C>(), C.cluster);
  }

  [[nodiscard]] TW_DEVICE WarpRows<C> rows() const {
    const Tile& tile = storage_.ring.tiles[tile_number_ % storage_.ring.kSlots];
    return {params_, tile,
            tile.first_row + (warpgroup_tile_number() * kWarpgroupTileRows) + (16 * warp_), rule_};
  }

  const Params& params_;
  Storage<C>& storage_;
  const int index_;
  const int warp_;
  Pipeline<typename Storage<C>::KeyTile, C.stages> keys_;
  Pipeline<typename Storage<C>::ValueTile, C.stages> values_;
  PingPong<C.consumers> ping_pong_;

  unsigned tile_number_ = ~0U;
  bool ended_, narrow_, has_rows_;
  Range unmasked_;
  LogitRule rule_;
  int skipped_;         ///< The tile's KV blocks that lie above this consumer's top one.
  int kv_blocks_left_;  ///< KV blocks whose Q K has yet to be issued.
  int key_;             ///< The first key of the latest KV block.
  PendingPv pending_pv_;

  HeldOperandA<C.columns_of(C.dim), C.columns_of(C.held_columns)> queries_;
  HalfQueries half_queries_;
  std::conditional_t<kFloat8, Float8Softmax, Softmax<Operand>> softmax_{};
  FragmentA<C.columns_of(C.keys)> probabilities_{};
  Accumulator<C.value_dim> output_;
  Accumulator<C.value_dim> product_;  ///< In fp8, the P V of one KV block.
};

}  // namespace tilewright::cuda::hopper
