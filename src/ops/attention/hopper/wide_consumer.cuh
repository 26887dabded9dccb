// The main loop for values of up to 512 columns, whose output takes two warpgroups' registers.
// Both own the same 64 rows. The leader does Q K and the softmax, and mails the probabilities to
// the follower. Then each multiplies them by its half of V.
#pragma once

#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/hopper/epilogue.cuh"
#include "ops/attention/hopper/half_queries.cuh"
#include "ops/attention/hopper/listed_keys.cuh"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/hopper/warp_rows.cuh"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::hopper {

template <Config C, class Element, class Loader>
class WideConsumer {
 public:
  TW_DEVICE WideConsumer(const Params& params, Storage<C>& storage, int index, int warp)
      : params_(params),
        storage_(storage),
        index_(index),
        warp_(warp),
        keys_(storage.k, storage.k_barriers),
        values_(value_pipeline(storage)) {}

  TW_DEVICE void run() {
    constexpr int kLeastFollowerRegisters = 176;
    constexpr int kLeaderRegisters = min(C.registers_of_consumers() - kLeastFollowerRegisters, 256);
    if (index_ == 0) {
      ptx::claim_registers<kLeaderRegisters>();
      lead();
    } else {
      ptx::claim_registers<C.registers_of_consumers() - kLeaderRegisters>();
      follow();
    }
  }

 private:
  using Operand = OperandOf<C, Element>;

  static constexpr int kColumns = C.value_dim / 2;
  static constexpr int kMailSent = 1;  // Named barriers.
  static constexpr int kMailRead = 2;
  static constexpr int kConverted = 3;
  static constexpr int kBoth = 2 * kWarpgroupThreads;

  static TW_DEVICE auto value_pipeline(Storage<C>& storage) {
    if constexpr (C.values_in_keys) {
      return Pipeline(storage.k, storage.k_barriers);
    } else {
      return Pipeline(storage.v, storage.v_barriers);
    }
  }

  TW_DEVICE void lead() {
    ptx::pdl_wait();
    HeldOperandA<C.dim, C.held_columns> queries(storage_.q[0]);
    HalfQueries half_queries;
    Softmax<Operand> softmax{};
    for_each_tile(storage_.ring, [&](const Tile& tile, unsigned n) {
      const WarpRows<C> rows = rows_of(tile);
      const bool has_rows = uniform(rows.first_row < params_.tiling.rows_of(tile.request));
      const Range unmasked = params_.tiling.warpgroup_tile(tile, 0).unmasked;
      const int top = uniform(tile.kv_blocks) - 1;
      storage_.q_barriers.full[0].wait(n % 2);
      if constexpr (kConvertsQueries<C, Element>) {
        if (has_rows) half_queries.convert(storage_.q[0], params_.problem.q.dtype, warp_);
        ptx::named_sync(kConverted, kWarpgroupThreads);
      }
      queries.load(warp_);
      ListedKeys listed;

      TW_NO_UNROLL for (int kv_block = top; kv_block >= 0; --kv_block) {
        Accumulator<C.keys> scores;
        const auto& keys = keys_.wait_until_full();
        Loader::fence_loads(params_, kv_block == top || kv_block == 0);
        queries.template times_transposed<Operand>(keys, scores);
        finish<0>(scores);
        C.values_in_keys ? keys_.advance() : keys_.template release<1>(warp_);
        storage_.q_barriers.empty[0].arrive(kv_block == 0 && lane_index() == 0);

        Rescaling rescaling;
        if (has_rows) {
          if constexpr (C.widens()) half_queries.restore(scores);
          rows.to_logits(scores, tile.first_key + (kv_block * C.keys), unmasked);
          if constexpr (C.gathers())
            listed.take(params_, scores, storage_.listed[&keys - storage_.k]);
          if (kv_block == top) {
            softmax.start(scores, rows.exponent_scale, probabilities_);
          } else {
            rescaling = softmax.update(scores, rows.exponent_scale, probabilities_, output_);
          }
        }
        send(rescaling);
        add_pv(/*first=*/kv_block == top, /*last=*/kv_block == 0);
      }
      const Rescaling normaliser = rows.close(softmax);
      send(normaliser);
      if constexpr (C.gathers()) listed.store_max_logits(rows, normaliser);
      Epilogue<C, Element>::store_columns(rows, output_, normaliser, 0);
    });
    ptx::named_sync(kMailRead, kBoth);  // Completes the follower's last arrival.
  }

  TW_DEVICE void follow() {
    ptx::pdl_wait();
    ptx::named_arrive(kMailRead, kBoth);
    for_each_tile(storage_.ring, [&](const Tile& tile, unsigned) {
      const int kv_blocks = uniform(tile.kv_blocks);
      TW_NO_UNROLL for (int kv_block = 0; kv_block < kv_blocks; ++kv_block) {
        const Rescaling rescaling = receive();
        if (__any_sync(kAllLanes, rescaling.factor[0] != 1.0F || rescaling.factor[1] != 1.0F)) {
          rescaling.apply(output_);
        }
        add_pv(/*first=*/kv_block == 0, /*last=*/kv_block == kv_blocks - 1);
      }
      Epilogue<C, Element>::store_columns(rows_of(tile), output_, receive(), kColumns);
    });
  }

  TW_DEVICE void add_pv(bool first, bool last) {
    const auto& stage = values_.wait_until_full();
    Loader::fence_loads(params_, first || last);
    multiply<Operand, C.widest_mma()>(probabilities_, stage.template columns<kColumns>(index_),
                                      output_, /*add=*/!first, /*halved=*/false);
    finish<0>(output_);
    ptx::pin(probabilities_.pairs);
    if constexpr (C.widens_in_place()) {
      storage_.float8_k_barriers.empty[&stage - storage_.k].arrive(warp_ == 0 && lane_index() == 0);
      values_.advance();
    } else {
      values_.template release<C.cluster>(warp_);
    }
  }

  TW_DEVICE void send(const Rescaling& rescaling) {
    ptx::named_sync(kMailRead, kBoth);
    TW_UNROLL for (int step = 0; step < C.keys / 16; ++step) {
      const std::uint32_t* pairs = probabilities_.step(step);
      storage_.mailbox.probabilities[step][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    storage_.mailbox.rescaling[thread()] = rescaling;
    ptx::named_arrive(kMailSent, kBoth);
  }

  TW_DEVICE Rescaling receive() {
    ptx::named_sync(kMailSent, kBoth);
    TW_UNROLL for (int step = 0; step < C.keys / 16; ++step) {
      const uint4 pairs = storage_.mailbox.probabilities[step][thread()];
      memcpy(probabilities_.step(step), &pairs, sizeof(pairs));
    }
    const Rescaling rescaling = storage_.mailbox.rescaling[thread()];
    ptx::named_arrive(kMailRead, kBoth);
    return rescaling;
  }

  static TW_DEVICE unsigned thread() { return threadIdx.x % kWarpgroupThreads; }

  [[nodiscard]] TW_DEVICE WarpRows<C> rows_of(const Tile& tile) const {
    return {params_, tile, tile.first_row + (cta_rank<C>() * kWarpgroupTileRows) + (16 * warp_)};
  }

  const Params& params_;
  Storage<C>& storage_;
  const int index_;
  const int warp_;
  Pipeline<typename Storage<C>::KeyTile, C.stages> keys_;
  Pipeline<SharedTile<C.keys, C.values_in_keys ? C.dim : C.value_dim>, C.stages> values_;
  FragmentA<C.keys> probabilities_{};
  Accumulator<kColumns> output_;
};

}  // namespace tilewright::cuda::hopper
