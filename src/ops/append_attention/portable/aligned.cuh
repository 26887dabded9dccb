// The append kernel for 16-bit heads whose rows are whole, aligned chunks.
//
// A thread takes two chunks of a head, chosen so that each pair that turns lies in one thread. It
// takes the same two of several heads, so its angles serve them all. It asks for every chunk before
// it looks for the token's slot and angles, and those waits overlap.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/append_attention/portable/token.cuh"
#include "ops/rope/problem.h"

namespace tilewright::cuda::append {

inline constexpr int kThreadHeads = 3;
inline constexpr int kThreadDims = 2 * kChunkSize;

struct AlignedParams {
  AppendProblem problem;
  int head_shift;  ///< log2 of the threads that share a head: at most a warp.
};

/// A chunk of a table or a weight, in Element or fp32. It is widened only where it is used, so that
/// nothing before that waits for the load.
template <class Element>
class Factors {
 public:
  TW_DEVICE void load(const Matrix& matrix, std::int64_t offset) {
    if (matrix.dtype == DType::kFloat32) {
      const auto* from = static_cast<const float*>(matrix.data) + offset;
      words_[0] = *reinterpret_cast<const uint4*>(from);
      words_[1] = *reinterpret_cast<const uint4*>(from + 4);
    } else {
      words_[0] =
          *reinterpret_cast<const uint4*>(static_cast<const Element*>(matrix.data) + offset);
    }
  }

  TW_DEVICE void to(float (&values)[kChunkSize], DType dtype) const {
    const auto [a, b, c, d] = words_[0];
    const auto [e, f, g, h] = words_[1];
    if (dtype == DType::kFloat32) {
      Chunk<float>{{a, b, c, d, e, f, g, h}}.to(values);
    } else {
      Chunk<Element>{{a, b, c, d}}.to(values);
    }
  }

 private:
  static constexpr unsigned kNan = ~0U;  ///< In either type.

  uint4 words_[2] = {{kNan, kNan, kNan, kNan}, {kNan, kNan, kNan, kNan}};
};

/// One thread's share of a token. Unless it `Quantises`, the caches are of Element and unscaled.
template <class Element, bool Quantises>
class TokenPart {
 public:
  explicit TW_DEVICE TokenPart(const AlignedParams& params)
      : problem_(params.problem), transform_(problem_.transform), shift_(params.head_shift) {
    pair_ = (static_cast<int>(threadIdx.x) & ((1 << shift_) - 1)) * kChunkSize;
    const bool apart = turns() && !transform_.interleaved;
    columns_[0] = apart ? pair_ : 2 * pair_;
    columns_[1] = columns_[0] + (apart ? transform_.pairs : kChunkSize);
  }

  TW_DEVICE void append(int token) const {
    Chunk<Element> chunks[kThreadHeads][2];
    TW_UNROLL for (int i = 0; i < kThreadHeads; ++i) load(chunks[i], token, head(i));
    const std::int64_t position = turns() ? transform_.positions.at(token) : -1;
    Factors<Element> angles[2];
    const Matrix& table = transform_.cos_sin;
    if (transform_.in_table(position)) {
      angles[0].load(table, (position * table.row) + pair_);
      angles[1].load(table, (position * table.row) + transform_.pairs + pair_);
    }
    const Slot slot = find_slot(problem_, token);
    const int heads = heads_to_move(problem_, slot);
    float cos[kChunkSize], sin[kChunkSize];
    angles[0].to(cos, table.dtype);
    angles[1].to(sin, table.dtype);

    TW_UNROLL for (int i = 0; i < kThreadHeads; ++i) {
      float values[2][kChunkSize];
      chunks[i][0].to(values[0]);
      chunks[i][1].to(values[1]);
      const float factor = has_norms() ? norm_factor(values) : 1.0F;  // The whole warp joins in.
      if (head(i) >= heads) continue;
      const HeadMove move(problem_, token, head(i), slot);
      if (has_norms() && move.group.norm.data != nullptr)
        normalise(values, factor, move.group.norm);
      if (pair_ < move.group.pairs) rotate(values, cos, sin);
      store(values, move);
    }
  }

 private:
  using Values = float[2][kChunkSize];

  [[nodiscard]] TW_DEVICE bool turns() const { return pair_ < transform_.pairs; }
  [[nodiscard]] TW_DEVICE bool has_norms() const {
    return transform_.q_norm.data != nullptr || transform_.k_norm.data != nullptr;
  }
  [[nodiscard]] TW_DEVICE int head(int i) const {
    return static_cast<int>(((((blockIdx.y * kThreadHeads) + i) * kThreads) + threadIdx.x) >>
                            shift_);
  }

  /// What does not exist reads as zeros.
  TW_DEVICE void load(Chunk<Element> (&chunks)[2], int token, int head) const {
    const HeadGroup& group = problem_.groups[problem_.group_of(head)];
    const Element* row = static_cast<const Element*>(group.source.data) +
                         group.source.offset(0, head - group.first_head, token);
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      chunks[half] = {};
      if (head < problem_.heads && columns_[half] < group.width) {
        chunks[half] = *reinterpret_cast<const Chunk<Element>*>(row + columns_[half]);
      }
    }
  }

  [[nodiscard]] TW_DEVICE float norm_factor(const Values& values) const {
    float squares = 0.0F;
    TW_UNROLL for (const auto& half : values) {
      TW_UNROLL for (const float value : half) squares += value * value;
    }
    TW_NO_UNROLL for (int step = 1; step < 1 << shift_; step *= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, step);
    }
    return rsqrtf(quick_quotient(squares, static_cast<float>(problem_.attention.dim)) +
                  transform_.norm_eps);
  }

  TW_DEVICE void normalise(Values& values, float factor, const Matrix& norm) const {
    Factors<Element> stored[2];
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      stored[half].load(norm, min(columns_[half], problem_.attention.dim - kChunkSize));
    }
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      float weights[kChunkSize];
      stored[half].to(weights, norm.dtype);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        values[half][i] = values[half][i] * factor * (weights[i] + transform_.norm_offset);
      }
    }
  }

  TW_DEVICE void rotate(Values& values, const float (&cos)[kChunkSize],
                        const float (&sin)[kChunkSize]) const {
    if (transform_.interleaved) {
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        auto& half = values[2 * i / kChunkSize];
        rotate_pair(half[2 * i % kChunkSize], half[(2 * i % kChunkSize) + 1], cos[i], sin[i]);
      }
    } else {
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        rotate_pair(values[0][i], values[1][i], cos[i], sin[i]);
      }
    }
  }

  TW_DEVICE void store(Values& values, const HeadMove& move) const {
    const Strided& tensor = move.group.destination;
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      if (columns_[half] >= move.group.width) continue;
      const auto store_as = [&]<class Stored>(Stored* data) {
        *reinterpret_cast<Chunk<Stored>*>(data + move.to + columns_[half]) =
            Chunk<Stored>::from(values[half]);
      };
      if (Quantises && move.scale != 1.0F) {
        TW_UNROLL for (float& value : values[half]) value = problem_.scaled(value, move.scale);
      }
      if (Quantises && tensor.dtype == DType::kFloat8E4M3) {
        store_as(static_cast<Float8E4M3*>(tensor.data));
      } else if (Quantises && tensor.dtype == DType::kFloat8E5M2) {
        store_as(static_cast<Float8E5M2*>(tensor.data));
      } else {
        store_as(static_cast<Element*>(tensor.data));
      }
    }
  }

  const AppendProblem& problem_;
  const HeadTransform& transform_;
  int shift_;
  int pair_;        ///< The first of its eight, if it turns any.
  int columns_[2];  ///< Where its chunks start.
};

template <class Element, bool Quantises>
__global__ void __launch_bounds__(kThreads, Quantises ? 5 : 6)
    aligned_kernel(const __grid_constant__ AlignedParams params) {
  if (begin_token(params.problem)) TokenPart<Element, Quantises>(params).append(token_of_cta());
}

}  // namespace tilewright::cuda::append
