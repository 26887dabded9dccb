// Sparse attention on tensor cores, for 16-bit queries and aligned keys.
//
// A head's output is 512 floats, so the eight warps share each row, and cut the work differently in
// each phase:
//
//   Q K       Split-K. A warp takes half of the KV block's keys and a quarter of the dims, and so
//             can keep its part of Q in registers. The partial scores meet in shared memory.
//   softmax   A few threads for each head.
//   P V       A warp takes one panel of the values, which are the keys that Q K has just read.
//
// Meanwhile the next KV blocks are on their way.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/pdl.cuh"
#include "ops/sparse_attention/portable/key_feed.cuh"
#include "ops/sparse_attention/portable/products.cuh"
#include "ops/sparse_attention/portable/work.cuh"

namespace tilewright::cuda::sparse {

template <int Rows, CacheLayout Layout>
struct MmaStorage {
  static constexpr int kStages = Layout == CacheLayout::kPlain ? 2 : 3;
  static constexpr int kPadding = 8;  ///< Spreads a fragment's rows over the banks.

  struct InLoop {
    KeyStage<Layout> stages[kStages];
    float scores[kDimParts][Rows][kBlockKeys + kPadding];
    /// The probabilities times each group's scales, in pairs.
    std::uint32_t weights[Panels<Layout>::kGroups][Rows][(kBlockKeys + kPadding) / 2];
  };

  union {
    InLoop loop;
    float sums[Rows][kMaxValueDim + kPadding];  ///< After the last KV block.
  };
  float factors[Rows];  ///< What each row's sums have yet to be multiplied by.
};

template <class Element, int Rows, CacheLayout Layout>
class MmaAttention {
 public:
  using Storage = MmaStorage<Rows, Layout>;

  TW_DEVICE MmaAttention(const Params& params, Storage& storage)
      : params_(params), storage_(storage), work_(params) {}

  TW_DEVICE void run() {
    const SparseAttentionProblem& problem = params_.problem;
    KeyFeed<Rows, Layout> feed(params_, work_);
    KeyProduct<Element, kTiles, Layout> keys(warp_ % kDimParts, problem.dim, [&](int row) {
      const std::int64_t offset = problem.q.offset(0, work_.first_head + row, work_.query);
      return work_.has_row(row) ? static_cast<const Element*>(problem.q.data) + offset : nullptr;
    });
    TW_NO_UNROLL for (int slot = 0; slot < kStages - 1; ++slot)
        feed.fetch_into(storage_.loop.stages[slot]);
    if constexpr (!kIsHalf<Element> && !Parts::kIsPlain) keys.convert_queries();

    ValueProduct<Element, kTiles, Layout> values(warp_);
    TW_NO_UNROLL for (int left = work_.blocks.size(), slot = 0; left > 0; --left) {
      KeyStage<Layout>& stage = storage_.loop.stages[slot];
      ptx::wait_for_copy_groups<kStages - 2>();
      stage.decode_scales();
      __syncthreads();
      feed.fetch_into(storage_.loop.stages[slot == 0 ? kStages - 1 : slot - 1]);
      slot = slot == kStages - 1 ? 0 : slot + 1;

      score(keys, stage);
      __syncthreads();
      softmax(stage);
      __syncthreads();
      if (warp_ * kPanelColumns < problem.value_dim) {
        values.rescale(storage_.factors);
        values.run(stage, storage_.loop.weights[Parts::group_of(warp_)]);
      }
    }
    __syncthreads();
    values.store(storage_.sums);
    finish();
  }

 private:
  using Parts = Panels<Layout>;
  static constexpr int kStages = Storage::kStages;
  static constexpr int kTiles = Rows / 16;
  static constexpr int kRowThreads = kThreads / Rows;  ///< In the softmax.
  static constexpr int kOwnKeys = kBlockKeys / kRowThreads;
  static constexpr float kLargestWeight = 0x1p15F;

  /// A value for each of a thread's keys in the softmax.
  struct alignas(4 * kOwnKeys) Run {
    float of[kOwnKeys];

    static TW_DEVICE Run in(const float* keys) {
      return reinterpret_cast<const Run*>(keys)[row_thread()];
    }
  };

  static TW_DEVICE int softmax_row() { return static_cast<int>(threadIdx.x / kRowThreads); }
  static TW_DEVICE int row_thread() { return static_cast<int>(threadIdx.x % kRowThreads); }

  static TW_DEVICE float max_of_row(float x) {
    TW_UNROLL for (int distance = 1; distance < kRowThreads; distance *= 2) {
      x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
    }
    return x;
  }

  TW_DEVICE void score(KeyProduct<Element, kTiles, Layout>& keys,
                       const KeyStage<Layout>& stage) const {
    const int first_key = 16 * (warp_ / kDimParts);
    Accumulator<16> scores[kTiles] = {};
    keys.run(stage, first_key, scores);
    TW_UNROLL for (int row = 0; row < 2 * kTiles; ++row) {
      float* to =
          storage_.loop.scores[warp_ % kDimParts][fragment_row(lane_index(), row)] + first_key;
      TW_UNROLL for (int i = 0; i < 4; i += 2) {
        *reinterpret_cast<float2*>(to + fragment_column(lane_index(), i)) = {
            scores[row / 2].at(row % 2, i), scores[row / 2].at(row % 2, i + 1)};
      }
    }
  }

  TW_DEVICE void softmax(const KeyStage<Layout>& stage) {
    Run values = Run::in(storage_.loop.scores[0][softmax_row()]);
    TW_UNROLL for (int part = 1; part < kDimParts; ++part) {
      const Run scores = Run::in(storage_.loop.scores[part][softmax_row()]);
      TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) values.of[i] += scores.of[i];
    }
    const Run marks = Run::in(stage.marks);
    float peak = row_.peak;
    TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      values.of[i] = logit_of(values.of[i], params_.scale, marks.of[i]);
      peak = fmaxf(peak, values.of[i]);
    }
    peak = max_of_row(peak);

    float factor = weight_of(row_.peak, peak);
    row_ = {.peak = peak, .sum = row_.sum * factor};
    TW_UNROLL for (float& value : values.of) {
      value = weight_of(value, peak);
      row_.sum += value;
    }
    if constexpr (!Parts::kIsPlain) factor = weigh_codes(stage, values, factor);
    if constexpr (Parts::kGroups > Parts::kScales) store_weights<Element>(Parts::kScales, values);
    if (row_thread() == 0) storage_.factors[softmax_row()] = factor;
  }

  /// A probability times a scale may lie outside fp16's range, so a row's weights and sums are
  /// kept relative to its heaviest weight so far. Returns what the sums must be multiplied by.
  TW_DEVICE float weigh_codes(const KeyStage<Layout>& stage, Run& probabilities, float decay) {
    // What a tail among the values counts as. Its weights have Element's range.
    constexpr float kTailScale = Parts::kGroups == Parts::kScales ? 0.0F
                                 : kIsHalf<Element>               ? 1.0F
                                                                  : 0x1p-40F;
    Run scales[Parts::kScales];
    TW_UNROLL for (int group = 0; group < Parts::kScales; ++group) scales[group] =
        Run::in(stage.scales[group]);
    const float earlier = heaviest_ * decay;
    heaviest_ = fmaxf(earlier, 0x1p-100F);
    TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      float largest = kTailScale;
      TW_UNROLL for (const Run& each : scales) largest = fmaxf(largest, fabsf(each.of[i]));
      heaviest_ = fmaxf(heaviest_, probabilities.of[i] * largest);
    }
    heaviest_ = max_of_row(heaviest_);

    const float inverse = ptx::reciprocal(heaviest_);
    TW_UNROLL for (float& value : probabilities.of) value *= kLargestWeight * inverse;
    TW_UNROLL for (int group = 0; group < Parts::kScales; ++group) {
      TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) scales[group].of[i] *= probabilities.of[i];
      store_weights<Half>(group, scales[group]);
    }
    return earlier == heaviest_ ? 1.0F : earlier * inverse;
  }

  template <class Weight>
  TW_DEVICE void store_weights(int group, const Run& weights) const {
    struct alignas(2 * kOwnKeys) Pairs {
      std::uint32_t of[kOwnKeys / 2];
    } pairs;
    TW_UNROLL for (int i = 0; i < kOwnKeys; i += 2) pairs.of[i / 2] =
        pack<Weight>(weights.of[i], weights.of[i + 1]);
    reinterpret_cast<Pairs*>(storage_.loop.weights[group][softmax_row()])[row_thread()] = pairs;
  }

  TW_DEVICE void finish() {
    TW_UNROLL for (int distance = 1; distance < kRowThreads; distance *= 2) {
      row_.sum += __shfl_xor_sync(kAllLanes, row_.sum, distance);
    }
    if (row_thread() == 0) {
      storage_.factors[softmax_row()] =
          work_.close(softmax_row(), row_) * (Parts::kIsPlain ? 1.0F : heaviest_ / kLargestWeight);
    }
    __syncthreads();
    work_.store(storage_.sums, storage_.factors);
  }

  const Params& params_;
  Storage& storage_;
  const Work<Rows> work_;
  const int warp_ = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  Denominator row_{.peak = -INFINITY, .sum = 0.0F};  ///< The sum is of this thread's keys.
  float heaviest_ = 0.0F;
};

/// Registers allow two CTAs of 16 rows on an SM.
constexpr int most_ctas_per_sm(int rows) { return rows <= 16 ? 2 : 1; }

template <class Element, int Rows, CacheLayout Layout>
__global__ void __launch_bounds__(kThreads, most_ctas_per_sm(Rows))
    mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  pdl_prologue();
  MmaAttention<Element, Rows, Layout>(params, *reinterpret_cast<MmaStorage<Rows, Layout>*>(memory))
      .run();
}

}  // namespace tilewright::cuda::sparse
