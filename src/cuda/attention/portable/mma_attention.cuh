// Attention in fp16 and bf16 on mma.sync. A block keeps its tile of Q in shared memory and walks
// over the keys. K and V have one buffer each: V arrives during Q K, and the next K during the
// softmax and P V. Each warp owns its rows, so warps meet only to hand those buffers over.
#pragma once

#include <cstdint>

#include "cuda/attention/chunk.cuh"
#include "cuda/attention/portable/config.h"
#include "cuda/attention/portable/plan.h"
#include "cuda/attention/portable/shared_tile.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/logits.cuh"
#include "cuda/tile/softmax.cuh"

namespace tilewright::cuda::portable {

template <class Element, Config kConfig>
class MmaAttention {
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kValueDim = kConfig.value_dim();
  static constexpr int kWarpRows = kConfig.warp_rows();

  using Scores = Accumulator<kKeys>[kFragments];
  using Probabilities = Operand<kKeys>[kFragments];

 public:
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kBlocksPerProcessor = kConfig.blocks_per_processor;

  union Shared {
    struct {
      SharedTile<Element, kConfig.rows(), kConfig.dim> q;
      SharedTile<Element, kKeys, kConfig.dim> k;
      SharedTile<Element, kKeys, kValueDim> v;
      Range visible[kConfig.rows()];  ///< Kept here, as the main loop has no registers to spare.
    } in;
    float out[kConfig.rows()][kValueDim];
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit && kConfig.rows() <= Config::kThreads);

  TW_DEVICE MmaAttention(const Plan& plan, const Tile& tile, Shared& shared)
      : plan_(plan), problem_(plan.problem), tile_(tile), shared_(shared) {
    logit_scale_ = kConfig.general ? plan.logit_scale(tile) : plan.scale;
    // A quantisation scale lies in device memory, and may be zero or negative.
    shapes_logits_ = kConfig.general && (needs_shaping(problem_) || !(logit_scale_ > 0.0F));
    softmax_scale_ = shapes_logits_ ? ptx::kLog2E : logit_scale_ * ptx::kLog2E;

    // Warps meet their first keys at different steps, so all start from a block that hides all.
    Accumulator<16> nothing;
    Operand<16> zeros;
    TW_UNROLL for (auto& softmax : softmax_) {
      nothing.for_each([](float& score, int, int) { score = -INFINITY; });
      softmax.start(nothing, softmax_scale_, zeros);
    }
  }

  TW_DEVICE void attend() {
    const Range needed = plan_.needed_keys(tile_);
    if (needed.size() == 0) return;
    const Range top = plan_.visible_keys(tile_, first_row());
    const Range bottom = plan_.visible_keys(tile_, first_row() + kWarpRows - 1);
    const Range seen_by_any{top.begin, first_row() < tile_.rows ? bottom.end : 0};
    const Range seen_by_all{bottom.begin, top.end};

    // Steps start at multiples of kKeys, so a row's result does not depend on the tile's height.
    int key = needed.begin / kKeys * kKeys;
    fetch_q();
    fetch_k(needed, key);
    if (const int row = static_cast<int>(threadIdx.x); row < kConfig.rows()) {
      shared_.in.visible[row] = plan_.visible_keys(tile_, row);
    }
    if constexpr (kConfig.general) {
      ptx::wait_for_copies();
      shared_.in.q.widen(problem_.q);
    }
    TW_NO_UNROLL for (; key < needed.end; key += kKeys) {
      const bool has_work = key < seen_by_any.end && key + kKeys > seen_by_any.begin;
      Scores scores{};

      receive(shared_.in.k, problem_.k);
      fetch_v(needed, key);
      if (has_work) multiply_q_k(scores);

      receive(shared_.in.v, problem_.v);
      if (key + kKeys < needed.end) fetch_k(needed, key + kKeys);
      if (!has_work) continue;

      if (shapes_logits_) shape(scores, key);
      if (key < seen_by_all.begin || key + kKeys > seen_by_all.end) hide(scores, key);
      Probabilities probabilities;
      TW_UNROLL for (int f = 0; f < kFragments; ++f) {
        softmax_[f].update(scores[f], softmax_scale_, probabilities[f], output_[f]);
      }
      multiply_p_v(probabilities);
    }
  }

  /// Results pass through shared memory, which turns a fragment's pairs into whole chunks.
  TW_DEVICE void store() {
    const float output_scale = kConfig.general ? plan_.output_scale(tile_) : 1.0F;
    __syncthreads();
    for_each_row([&](int f, int half, int row) {
      const float factor = finish_row(softmax_[f].total(half, softmax_scale_), row) * output_scale;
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
      if constexpr (kConfig.general) {
        store_quantised<Element>(values, out, offset, count);
      } else {
        Chunk<Element>::from(values).store(out, offset, count);
      }
    }
  }

 private:
  static TW_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }
  static TW_DEVICE int first_row() { return warp_index() * kWarpRows; }

  /// Calls visit(fragment, half, row in the tile) for each row of which the thread has a part.
  template <class Visit>
  static TW_DEVICE void for_each_row(Visit visit) {
    TW_UNROLL for (int f = 0; f < kFragments; ++f) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        visit(f, half, first_row() + (16 * f) + fragment_row(lane_index(), half));
      }
    }
  }

  template <class Buffer, class StartOf>
  static TW_DEVICE void fetch(Buffer& buffer, const Strided& tensor, bool is_chunked, int width,
                              StartOf start_of) {
    if constexpr (kConfig.general) {
      buffer.fetch(tensor, is_chunked, width, start_of);
    } else {
      buffer.fetch_chunks(tensor, width, start_of);
    }
  }

  /// After this barrier the buffer is full, and no warp still reads the other one.
  template <class Buffer>
  static TW_DEVICE void receive(Buffer& buffer, const Strided& tensor) {
    ptx::wait_for_copies();
    if constexpr (kConfig.general) buffer.widen(tensor);
    __syncthreads();
  }

  [[nodiscard]] TW_DEVICE RowStart key_start(const Strided& tensor, Range needed, int key) const {
    return kConfig.general ? plan_.key_start(tensor, tile_, needed, key)
                           : Plan::unpaged_key_start(tensor, tile_, needed, key);
  }

  TW_DEVICE void fetch_q() {
    fetch(shared_.in.q, problem_.q, plan_.q_is_chunked, problem_.dim,
          [&](int row) { return plan_.query_start(problem_.q, tile_, row); });
  }

  TW_DEVICE void fetch_k(Range needed, int key) {
    fetch(shared_.in.k, problem_.k, plan_.k_is_chunked, problem_.dim,
          [&](int row) { return key_start(problem_.k, needed, key + row); });
  }

  TW_DEVICE void fetch_v(Range needed, int key) {
    const int width = problem_.value_dim - tile_.first_column;
    fetch(shared_.in.v, problem_.v, plan_.v_is_chunked, width, [&](int row) {
      RowStart start = key_start(problem_.v, needed, key + row);
      start.offset += tile_.first_column * problem_.v.column;
      return start;
    });
  }

  TW_DEVICE void multiply_q_k(Scores& scores) const {
    TW_UNROLL for (int step = 0; step < kConfig.dim / 16; ++step) {
      std::uint32_t q[kFragments][4];
      TW_UNROLL for (int f = 0; f < kFragments; ++f) {
        shared_.in.q.read_left(q[f], (warp_index() * kFragments) + f, step);
      }
      TW_UNROLL for (int square = 0; square < kKeys / 16; ++square) {
        std::uint32_t k[4];
        shared_.in.k.read_right_transposed(k, square, step);
        TW_UNROLL for (int f = 0; f < kFragments; ++f) multiply(scores[f], square, q[f], k);
      }
    }
  }

  TW_DEVICE void multiply_p_v(Probabilities& probabilities) {
    TW_UNROLL for (int step = 0; step < kKeys / 16; ++step) {
      TW_UNROLL for (int square = 0; square < kValueDim / 16; ++square) {
        std::uint32_t v[4];
        shared_.in.v.read_right(v, step, square);
        TW_UNROLL for (int f = 0; f < kFragments; ++f) {
          multiply(output_[f], square, probabilities[f].step(step), v);
        }
      }
    }
  }

  /// Adds a product of two squares to 16 columns of a sum.
  template <int Columns>
  static TW_DEVICE void multiply(Accumulator<Columns>& sum, int square, const std::uint32_t* left,
                                 const std::uint32_t* right) {
    ptx::mma_sync<Element>(sum.values + (8 * square), left, right);
    ptx::mma_sync<Element>(sum.values + (8 * square) + 4, left, right + 2);
  }

  TW_DEVICE void shape(Scores& scores, int key) const {
    for_each_row([&](int f, int half, int index) {
      const auto [head, query] = plan_.row(tile_, index);
      const QueryRow row{.request = tile_.request,
                         .head = head,
                         .query = query,
                         .position = tile_.span.position(query)};
      shape_logits(scores[f], half, problem_, row, key, logit_scale_);
    });
  }

  TW_DEVICE void hide(Scores& scores, int key) const {
    for_each_row([&](int f, int half, int row) {
      hide_outside(scores[f], half, key, shared_.in.visible[row]);
    });
  }

  /// Writes the row's LSE, and returns what normalises its output.
  [[nodiscard]] TW_DEVICE float finish_row(RowTotal total, int row) const {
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
    return reinterpret_cast<Vector&>(shared_.out[row][column ^ (row % 4 * 8) ^ (column / 32 % 2 * 4)]);
  }

  const Plan& plan_;
  const AttentionProblem& problem_;
  const Tile& tile_;
  Shared& shared_;
  float logit_scale_, softmax_scale_;
  bool shapes_logits_;
  Softmax<Element> softmax_[kFragments];
  Accumulator<kValueDim> output_[kFragments]{};
};

}  // namespace tilewright::cuda::portable
