// One warp's online softmax over blocks of 16 keys. Both products are transposed, so that the keys
// fill an MMA's 16 rows and the few heads only its 8 columns:
//
//     scores[key, head] = K[key, dim] Q[dim, head]
//     output[dim, head] += V[dim, key] P[key, head]
//
// K and V go from the cache straight to registers. A sum over dims may take them in any order, and
// the output's dims may lie in any order, so each thread simply loads 16 bytes of a row.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/ptx/transpose.cuh"
#include "ops/attention/hopper/decode/work.cuh"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::decode {

/// exp(x - peak), which is 0 if both are -inf.
TW_DEVICE float exp_below(float x, float peak) {
  return x == -INFINITY ? 0.0F : ptx::exp2((x - peak) * ptx::kLog2E);
}

/// A thread's part of a result that is not yet normalised: of heads 2 x (lane % 4) and the next,
/// the chunk lane / 4 of each 64 dims.
template <int Dim>
struct PartialResult {
  static constexpr int kRuns = Dim / 64;

  float output[kRuns][4][4] = {};  ///< By run, pair of dims, and (dim in the pair, head).
  Denominator denominators[2] = {{-INFINITY, 0.0F}, {-INFINITY, 0.0F}};
};

template <class Element, int Dim>
class WarpAttention {
 public:
  explicit TW_DEVICE WarpAttention(const Params& params) : params_(params) {}

  TW_DEVICE void load_keys(Slot slots) {
    last_slot_ = max(last_slot_, slots);
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const uint4* row = row_of(params_.attention.k, slots, fragment_row(lane_index(), half));
      TW_UNROLL for (int run = 0; run < Dim / 32; ++run) {
        keys_[half][run] = __ldcs(row + (4 * run) + (lane_index() % 4));
      }
    }
  }

  TW_DEVICE void load_values(Slot slots) {
    TW_UNROLL for (int i = 0; i < 4; ++i) {
      const uint4* row = row_of(params_.attention.v, slots, fragment_column(lane_index(), i));
      TW_UNROLL for (int run = 0; run < Dim / 64; ++run) {
        values_[i][run] = __ldcs(row + (8 * run) + (lane_index() / 4));
      }
    }
  }

  /// After this the keys' registers are free for the next block's.
  TW_DEVICE void score(const Queries<Element, Dim>& queries) {
    float sums[2][4] = {};  // Two chains of MMAs are half as long as one.
    TW_UNROLL for (int run = 0; run < Dim / 32; ++run) {
      const Chunk<Element> q = queries[lane_index() / 4][(4 * run) + (lane_index() % 4)];
      const uint4& top = keys_[0][run];
      const uint4& bottom = keys_[1][run];
      const std::uint32_t k[2][4] = {{top.x, bottom.x, top.y, bottom.y},
                                     {top.z, bottom.z, top.w, bottom.w}};
      TW_UNROLL for (int i = 0; i < 2; ++i)
          ptx::mma_sync<Element>(sums[i], k[i], q.words + (2 * i));
    }
    TW_UNROLL for (int i = 0; i < 4; ++i) logits_[i] = (sums[0][i] + sums[1][i]) * params_.scale;
  }

  /// Takes the block's first `visible` keys into the result. After this the values' are free too.
  TW_DEVICE void accumulate(int visible) {
    const float cap = params_.attention.softcap;
    if (cap != 0.0F) [[unlikely]] {
      TW_UNROLL for (float& logit : logits_) logit = cap * tanhf(logit / cap);
    }
    TW_UNROLL for (int i = 0; i < 4; ++i) {
      if (fragment_row(lane_index(), i / 2) >= visible) logits_[i] = -INFINITY;
    }
    float rescaling[2];
    TW_UNROLL for (int head = 0; head < 2; ++head) {
      auto& [peak, sum] = result_.denominators[head];
      float top = fmaxf(peak, fmaxf(logits_[head], logits_[2 + head]));
      TW_UNROLL for (int distance = 4; distance < 32; distance *= 2) {
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
      }
      rescaling[head] = exp_below(peak, top);
      TW_UNROLL for (int i = head; i < 4; i += 2) logits_[i] = exp_below(logits_[i], top);
      sum = fmaf(sum, rescaling[head], logits_[head] + logits_[2 + head]);
      peak = top;
    }

    const std::uint32_t p[2] = {ptx::transpose(pack<Element>(logits_[0], logits_[1])),
                                ptx::transpose(pack<Element>(logits_[2], logits_[3]))};
    TW_UNROLL for (int run = 0; run < Dim / 64; ++run) {
      TW_UNROLL for (int pair = 0; pair < 4; ++pair) {
        const auto word = [&](int key) { return (&values_[key][run].x)[pair]; };
        constexpr unsigned kLows = 0x5410;
        constexpr unsigned kHighs = 0x7632;
        const std::uint32_t v[4] = {
            __byte_perm(word(0), word(1), kLows), __byte_perm(word(0), word(1), kHighs),
            __byte_perm(word(2), word(3), kLows), __byte_perm(word(2), word(3), kHighs)};
        float (&output)[4] = result_.output[run][pair];
        TW_UNROLL for (int i = 0; i < 4; ++i) output[i] *= rescaling[i % 2];
        ptx::mma_sync<Element>(output, v, p);
      }
    }
  }

  /// A key on a page outside the pool, or `is_poisoned`, makes it NaN.
  TW_DEVICE const PartialResult<Dim>& finish(bool is_poisoned) {
    is_poisoned = __any_sync(kAllLanes, is_poisoned || last_slot_ == kNoSlot);
    TW_UNROLL for (Denominator& each : result_.denominators) {
      TW_UNROLL for (int distance = 4; distance < 32; distance *= 2) {
        each.sum += __shfl_xor_sync(kAllLanes, each.sum, distance);
      }
      if (is_poisoned) each.sum = NAN;
    }
    return result_;
  }

 private:
  static TW_DEVICE const uint4* row_of(const Strided& cache, Slot slots, int key) {
    return static_cast<const uint4*>(cache.data) +
           __shfl_sync(kAllLanes, slots == kNoSlot ? 0 : slots, key);
  }

  const Params& params_;
  uint4 keys_[2][Dim / 32];
  uint4 values_[4][Dim / 64];
  float logits_[4];  ///< By (half of the keys, head). Later, their exponentials.
  PartialResult<Dim> result_;
  Slot last_slot_ = 0;  ///< The greatest that was read.
};

}  // namespace tilewright::cuda::decode
