// The main loop. A consumer is a warpgroup that owns a strip of 64 query rows. In each of its turns
// on the tensor cores it issues one block's Q K and the previous block's P V. It then does the
// softmax during the others' turns:
//
//     consumer 0   | QK(1) PV(0) | softmax(1)  | QK(2) PV(1) | softmax(2)  |
//     consumer 1   | softmax(0)  | QK(1) PV(0) | softmax(1)  | QK(2) PV(1) |
//
// So a block's P V is always one turn late, and is called `owed` until then. For each tile:
//
//     top_block()     Q K of the highest block, and perhaps the P V that the last tile owes
//     next_block()    Q K of each lower block, and the owed P V
//     then the last P V, in a turn of its own if no tile follows at once, and the output
#pragma once

#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/hopper/epilogue.cuh"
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
    bool begun = false;  // Whether the strip's top block went out with the tile before.
    for (open_tile(); !ended_;) {
      if (!begun) {
        pass_over_blocks();
        if (blocks_left_ == 0) {
          pass_over_queries();
          open_tile();
          continue;
        }
        top_block</*WithValues=*/false>();
      }
      TW_NO_UNROLL while (blocks_left_ > 0) next_block();

      const WarpRows<C> done = rows();
      const Rescaling normaliser = done.close(softmax_);
      open_tile();  // From here on only `done`, the output and the owed P V are the old tile's.
      begun = C.overlaps_tiles && !ended_ && skipped_ == 0;
      if (begun) {
        top_block</*WithValues=*/true>();
      } else {
        issue_values(/*ends_tile=*/true);
        finish_values();
      }
      Output<C, Element>::store(done, output_, normaliser, storage_, index_, warp_);
      __syncwarp();  // Or ptxas takes the whole loop to be divergent, and shuns uniform registers.
    }
    ping_pong_.close();
    Output<C, Element>::finish();
  }

 private:
  /// The type of P and V. fp8 widens to fp16 in a quarter of the instructions that bf16 takes.
  using Value = std::conditional_t<C.widens(), Half, Element>;

  static constexpr bool kHoldsAllQueries = C.held_columns == C.dim;

  /// The block whose P V has yet to be issued. The top block's starts the output afresh.
  enum class Owed : std::uint8_t { kNarrowTop, kTop, kLater };

  /// The strip's first block, which is its highest. The tile before may still owe its last P V.
  template <bool WithValues>
  TW_DEVICE void top_block() {
    storage_.q_barriers.full[index_].wait(tile_number_ % 2);
    queries_.load(warp_);
    if constexpr (kHoldsAllQueries) release_queries(true);

    const auto process = [&](auto scores, Owed owed) {
      const WarpRows<C> own = rows();
      multiply_in_turn<WithValues>(scores, /*top=*/true);
      if (has_rows()) {
        own.to_logits(scores, key_, unmasked_);
        softmax_.start(scores, own.exponent_scale, probabilities_);
      }
      owed_ = owed;
    };
    if constexpr (C.trims) {
      if (narrow_) return process(Accumulator<C.keys / 2>(), Owed::kNarrowTop);
    }
    process(Accumulator<C.keys>(), Owed::kTop);
  }

  TW_DEVICE void next_block() {
    Accumulator<C.keys> scores;
    const WarpRows<C> own = rows();
    multiply_in_turn</*WithValues=*/true>(scores, /*top=*/false);
    if (has_rows()) {
      own.to_logits(scores, key_, unmasked_);
      softmax_.update(scores, own.exponent_scale, probabilities_, output_);
    }
    owed_ = Owed::kLater;
  }

  /// Gets the next block's scores, and adds the owed block's P V to the output.
  template <bool WithValues, int Keys>
  TW_DEVICE void multiply_in_turn(Accumulator<Keys>& scores, bool top) {
    --blocks_left_;
    key_ -= C.keys;
    const auto& keys = keys_.wait_until_full();
    Loader::fence_loads(params_, top);
    ping_pong_.wait();
    queries_.template times_transposed<Element>(keys, scores);
    if constexpr (WithValues)
      issue_values(/*ends_tile=*/top);  // A top block pays for the tile before.
    ping_pong_.pass();

    finish<(WithValues ? 1 : 0)>(scores);
    keys_.template release<C.cluster>(warp_);
    if constexpr (!kHoldsAllQueries) release_queries(blocks_left_ == 0);
    if constexpr (WithValues) finish_values();
  }

  TW_DEVICE void issue_values(bool ends_tile) {
    const auto& values = values_.wait_until_full();
    Loader::fence_loads(params_, ends_tile || owed_ != Owed::kLater);
    multiply<Value>(probabilities_, values, output_, /*add=*/owed_ == Owed::kLater,
                    /*halved=*/C.trims && owed_ == Owed::kNarrowTop);
  }

  TW_DEVICE void finish_values() {
    finish<0>(output_);
    ptx::pin(probabilities_.pairs);
    values_.template release<C.cluster>(warp_);
  }

  TW_DEVICE void open_tile() {
    const Tile& tile = storage_.ring.wait(++tile_number_);
    const int tile_blocks = uniform(tile.blocks);
    ended_ = tile_blocks == 0;
    if (ended_) return;
    const Strip strip = params_.tiling.strip(tile, strip_number());
    blocks_left_ = uniform(strip.blocks);
    skipped_ = tile_blocks - blocks_left_;
    key_ = uniform(tile.first_key) + (blocks_left_ * C.keys);
    narrow_ = uniform(strip.narrow);
    unmasked_ = {.begin = uniform(strip.unmasked.begin), .end = uniform(strip.unmasked.end)};
    has_rows_ = uniform(rows().first_row < params_.tiling.rows_of(tile.request));
    if (skipped_ > 0) give_up_turn();  // At once, or the others would wait for our epilogue.
  }

  /// Blocks above this strip's diagonal still have to be released, and their turns passed on.
  TW_DEVICE void pass_over_blocks() {
    TW_NO_UNROLL for (int block = 0; block < skipped_; ++block) {
      if (block > 0) give_up_turn();  // open_tile() gave up the first.
      keys_.wait_until_full();
      values_.wait_until_full();
      ping_pong_.sync_group();  // Or a slow warp could miss the phase, once the slots are refilled.
      keys_.template release<C.cluster>(warp_);
      values_.template release<C.cluster>(warp_);
    }
  }

  TW_DEVICE void give_up_turn() {
    ping_pong_.wait();
    ping_pong_.pass();
  }

  TW_DEVICE void pass_over_queries() {
    storage_.q_barriers.full[index_].wait(tile_number_ % 2);
    release_queries(true);
  }

  TW_DEVICE void release_queries(bool condition) {
    storage_.q_barriers.empty[index_].arrive(condition && lane_index() == 0);
  }

  /// In decode most warps have none. They must join in the products, but can skip the rest.
  [[nodiscard]] TW_DEVICE bool has_rows() const {
    return C.transport == Transport::kBoxes || has_rows_;
  }

  [[nodiscard]] TW_DEVICE int strip_number() const {
    return strip_index(index_, cta_rank<C>(), C.cluster);
  }

  [[nodiscard]] TW_DEVICE WarpRows<C> rows() const {
    const Tile& tile = storage_.ring.tiles[tile_number_ % TileRing::kSlots];
    return {params_, tile, tile.first_row + (strip_number() * kStripRows) + (16 * warp_)};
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
  int skipped_;      ///< Blocks of the tile above the strip's.
  int blocks_left_;  ///< Whose Q K has yet to be issued.
  int key_;          ///< The first of the latest block.
  Owed owed_;

  HeldOperandA<C.dim, C.held_columns> queries_;
  Softmax<Value> softmax_{};
  FragmentA<C.keys> probabilities_{};
  Accumulator<C.value_dim> output_;
};

}  // namespace tilewright::cuda::hopper
