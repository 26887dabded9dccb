// Attention in fp16 and bf16 on mma.sync. A CTA keeps its tile of Q in shared memory and walks
// over the keys. K and V have one buffer each: V arrives during Q K, and the next K during the
// softmax and P V. Each warp owns its rows, so warps meet only to hand those buffers over.
#pragma once

#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/logits.cuh"
#include "ops/attention/portable/config.h"
#include "ops/attention/portable/plan.h"
#include "ops/attention/portable/tiles.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/attention/tree_mask.cuh"

namespace tilewright::cuda::portable {

template <class Element, Config kConfig>
class MmaAttention {
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kValueDim = kConfig.value_dim();
  static constexpr int kWarpRows = kConfig.warp_rows();

  using Inputs = Tiles<Element, kConfig>;
  using Scores = Inputs::Scores;

 public:
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kCtasPerSm = kConfig.ctas_per_sm;

  struct Shared {
    union {
      Inputs in;
      float out[kConfig.rows()][kValueDim];
    };
    // The main loop has no registers to spare for these.
    Range visible[kConfig.rows()];
    KeyPlace places[2][kConfig.general ? kKeys : 1];  ///< For this step and the next.
    Tile tile;
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  static_assert(kConfig.rows() <= kThreads && kKeys <= kThreads && (kKeys & (kKeys - 1)) == 0);

  TW_DEVICE MmaAttention(const Plan& plan, Shared& shared)
      : plan_(plan), problem_(plan.problem), tile_(shared.tile), shared_(shared) {
    logit_scale_ = kConfig.general ? plan.logit_scale(tile_) : plan.scale;
    // A quantisation scale lies in device memory, and may be zero or negative.
    shapes_logits_ = kConfig.general && (needs_shaping(problem_) || !(logit_scale_ > 0.0F));
    softmax_scale_ = shapes_logits_ ? ptx::kLog2E : logit_scale_ * ptx::kLog2E;

    // Warps meet their first keys at different steps, so all start from a fully masked one.
    Accumulator<16> nothing;
    FragmentA<16> zeros;
    TW_UNROLL for (auto& softmax : softmax_) {
      nothing.for_each([](float& score, int, int) { score = -INFINITY; });
      softmax.start(nothing, softmax_scale_, zeros);
    }
  }

  TW_DEVICE void attend() {
    Range own = plan_.needed_keys(tile_);
    if (own.size() > 0 && is_split()) own = plan_.splits.keys_of(split(), own, kKeys);
    if (own.size() == 0) return;
    fetch_q();
    if (const int row = static_cast<int>(threadIdx.x); row < kConfig.rows()) {
      const Range all = plan_.visible_keys(tile_, row);
      shared_.visible[row] = {.begin = max(all.begin, own.begin), .end = min(all.end, own.end)};
    }
    __syncthreads();

    // Steps start at multiples of kKeys, so a row's result does not depend on the tile's height.
    int key = needed().begin / kKeys * kKeys;
    if constexpr (kConfig.general) {
      find_keys(key);
      receive(shared_.in.q, problem_.q);
    }
    fetch_k(key);
    TW_NO_UNROLL for (; key < needed().end; key += kKeys) {
      receive(shared_.in.k, problem_.k);
      fetch_v(key);
      if constexpr (kConfig.general) find_keys(key + kKeys);
      const bool has_work = sees_any(key);
      Scores scores{};
      if (has_work) {
        shared_.in.multiply_q_k(first_row(), scores);
        if (shapes_logits_) shape(scores, key);
        if (!sees_all(key)) hide(scores, key);
      }

      receive(shared_.in.v, problem_.v);
      if (key + kKeys < needed().end) fetch_k(key + kKeys);
      if (!has_work) continue;
      typename Inputs::Probabilities probabilities;
      TW_UNROLL for (int f = 0; f < kFragments; ++f) {
        softmax_[f].update(scores[f], softmax_scale_, probabilities[f], output_[f]);
      }
      shared_.in.multiply_p_v(probabilities, output_);
    }
  }

  /// Results pass through shared memory, which turns a fragment's pairs into whole chunks.
  TW_DEVICE void store() {
    __syncthreads();
    const float unscaled = tile_.poisoned ? NAN : 1.0F;
    const float output_scale = kConfig.general ? plan_.output_scale(tile_) : unscaled;
    for_each_row([&](int f, int half, int row) {
      const float factor =
          finish_row(softmax_[f].denominator(half, softmax_scale_), row) * output_scale;
      TW_UNROLL for (int i = 0; i < kValueDim / 4; i += 2) {
        staged<float2>(row, fragment_column(lane_index(), i)) = {
            output_[f].at(half, i) * factor, output_[f].at(half, i + 1) * factor};
      }
    });
    __syncwarp();

    constexpr int kRowChunks = kValueDim / kChunkSize;
    const int column = lane_index() % kRowChunks * kChunkSize;
    const int count = problem_.value_dim - tile_.first_column - column;
    const int end = min(first_row() + kWarpRows, tile_.rows);
    const Strided& out = problem_.out;
    TW_NO_UNROLL for (int row = first_row() + (lane_index() / kRowChunks); row < end;
                      row += 32 / kRowChunks) {
      const float4 low = staged<float4>(row, column);
      const float4 high = staged<float4>(row, column + 4);
      const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const std::int64_t offset =
          plan_.query_start(out, tile_, row).offset + ((tile_.first_column + column) * out.column);
      if (is_split()) {
        float* to = plan_.splits.values_of(split(), plan_.split_row(tile_, row),
                                           tile_.first_column + column);
        if (count > 0) reinterpret_cast<Chunk<float>&>(*to) = Chunk<float>::from(values);
      } else if constexpr (kConfig.general) {
        store_quantised<Element>(values, out, offset, count);
      } else {
        Chunk<Element>::from(values).store(out, offset, count);
      }
    }
  }

 private:
  static TW_DEVICE int first_row() { return static_cast<int>(threadIdx.x / 32) * kWarpRows; }

  [[nodiscard]] TW_DEVICE bool is_split() const {
    return kConfig.general && plan_.splits.count > 1;
  }
  static TW_DEVICE int split() { return static_cast<int>(blockIdx.y); }

  [[nodiscard]] TW_DEVICE Range needed() const {
    return {.begin = shared_.visible[0].begin, .end = shared_.visible[kConfig.rows() - 1].end};
  }

  // Whether the warp's rows see a step's keys. The first and the last row bound the others.

  [[nodiscard]] TW_DEVICE bool sees_any(int key) const {
    const Range* rows = shared_.visible + first_row();
    return first_row() < tile_.rows && key + kKeys > rows[0].begin && key < rows[kWarpRows - 1].end;
  }

  [[nodiscard]] TW_DEVICE bool sees_all(int key) const {
    const Range* rows = shared_.visible + first_row();
    return key >= rows[kWarpRows - 1].begin && key + kKeys <= rows[0].end;
  }

  /// Calls visit(fragment, half, row in the tile) for each row of which the thread has a part.
  template <class Visit>
  static TW_DEVICE void for_each_row(Visit visit) {
    TW_UNROLL for (int f = 0; f < kFragments; ++f) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        visit(f, half, first_row() + (16 * f) + fragment_row(lane_index(), half));
      }
    }
  }

  /// After this barrier the buffer is full, and no warp still reads the other one.
  template <class Buffer>
  static TW_DEVICE void receive(Buffer& buffer, const Strided& tensor) {
    ptx::wait_for_copies();
    if constexpr (kConfig.general) buffer.widen(tensor);
    __syncthreads();
  }

  /// Looks up each key of a step once, for all the threads that will fetch a part of it. The last
  /// warps do so, as they are the ones without rows in a decode step.
  TW_DEVICE void find_keys(int key) {
    const int row = static_cast<int>(threadIdx.x) - (kThreads - kKeys);
    if (row >= 0) places(key)[row] = plan_.key_place(tile_, needed(), key + row);
  }

  [[nodiscard]] TW_DEVICE KeyPlace* places(int key) const {
    return shared_.places[(key & kKeys) != 0 ? 1 : 0];
  }

  TW_DEVICE void fetch_q() {
    const auto start_of = [&, tile = tile_](int row) {
      return plan_.query_start(problem_.q, tile, row);
    };
    if constexpr (kConfig.general) {
      shared_.in.q.fetch(problem_.q, plan_.q_is_chunked, problem_.dim, start_of);
    } else {
      shared_.in.q.fetch_chunks(problem_.q, problem_.dim, start_of);
    }
  }

  TW_DEVICE void fetch_k(int key) {
    fetch_step(shared_.in.k, problem_.k, plan_.k_is_chunked, {0, problem_.dim}, key);
  }

  TW_DEVICE void fetch_v(int key) {
    const int first = kValueDim == kWidestSlice ? tile_.first_column : 0;
    fetch_step(shared_.in.v, problem_.v, plan_.v_is_chunked, {first, problem_.value_dim}, key);
  }

  template <class Buffer>
  TW_DEVICE void fetch_step(Buffer& buffer, const Strided& tensor, bool is_chunked, Range columns,
                            int key) {
    const int width = columns.end - columns.begin;
    if constexpr (kConfig.general) {
      buffer.fetch(tensor, is_chunked, width, [&](int row) {
        return places(key)[row].start(tensor, tile_.kv_head, columns.begin);
      });
    } else {
      const std::int64_t origin =
          tensor.offset(tile_.request, tile_.kv_head, tile_.span.kv_start) + columns.begin;
      buffer.fetch_run(static_cast<const Element*>(tensor.data) + origin, tensor.row, key, needed(),
                       width);
    }
  }

  TW_DEVICE void shape(Scores& scores, int key) const {
    for_each_row([&](int f, int half, int index) {
      const auto [head, query] = plan_.row(tile_, index);
      const QueryRow row{.request = tile_.request,
                         .head = head,
                         .query = query,
                         .position = tile_.span.position(query)};
      shape_logits(scores[f], half, problem_, row, key, logit_scale_,
                   problem_.mask.data != nullptr);
      apply_tree_mask(scores[f], half, problem_, tile_.span, query, key);
    });
  }

  TW_DEVICE void hide(Scores& scores, int key) const {
    for_each_row([&](int f, int half, int row) {
      hide_outside(scores[f], half, key, shared_.visible[row]);
    });
  }

  /// Writes the row's LSE, or in a split its denominator, and returns what normalises its output.
  [[nodiscard]] TW_DEVICE float finish_row(Denominator denominator, int row) const {
    RowTotal total = RowTotal::of(denominator);
    if (is_split()) {
      if (tile_.is_padding()) denominator.sum = Splits::kSumOfPadding;
      if (tile_.poisoned) denominator.sum = NAN;
      if (lane_index() % 4 == 0 && tile_.first_column == 0 && row < tile_.rows) {
        reinterpret_cast<Denominator*>(plan_.splits.denominators)[(split() * plan_.splits.rows) +
                                                                  plan_.split_row(tile_, row)] =
            denominator;
      }
      return total.factor;
    }
    const Strided& sinks = problem_.sinks;
    if (sinks.data != nullptr && !tile_.is_padding()) {
      total.add_sink(load_float(sinks, sinks.offset(0, plan_.row(tile_, row).head)));
    }
    if (lane_index() % 4 == 0) plan_.store_lse(tile_, row, total.lse);
    return total.factor;
  }

  /// Swizzled against bank conflicts, both for pairs from four rows and for a row's chunks.
  template <class Vector>
  TW_DEVICE Vector& staged(int row, int column) {
    return reinterpret_cast<Vector&>(
        shared_.out[row][column ^ (row % 4 * 8) ^ (column / 32 % 2 * 4)]);
  }

  const Plan& plan_;
  const AttentionProblem& problem_;
  Tile& tile_;
  Shared& shared_;
  float logit_scale_, softmax_scale_;
  bool shapes_logits_;
  Softmax<Element> softmax_[kFragments];
  Inputs::Output output_{};
};

}  // namespace tilewright::cuda::portable
