// The append kernel for any types, strides and head dims: a warp to a head, a value at a time.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/tile/element.cuh"
#include "cuda/tile/float8.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/append_attention/portable/token.cuh"
#include "ops/rope/problem.h"

namespace tilewright::cuda::append {

inline constexpr int kWarps = kThreads / 32;

TW_DEVICE void store_float(const Strided& tensor, std::int64_t offset, float value) {
  if (tensor.dtype == DType::kFloat32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.dtype == DType::kFloat16) {
    static_cast<Half*>(tensor.data)[offset] = __float2half_rn(value);
  } else if (tensor.dtype == DType::kBFloat16) {
    static_cast<BFloat16*>(tensor.data)[offset] = __float2bfloat16_rn(value);
  } else {
    static_cast<std::uint8_t*>(tensor.data)[offset] =
        static_cast<std::uint8_t>(pack_float8(value, 0.0F, tensor.dtype));
  }
}

/// For a whole warp.
TW_DEVICE void move_head(const AppendProblem& problem, const HeadMove& move,
                         std::int64_t position) {
  const HeadTransform& transform = problem.transform;
  const HeadGroup& group = move.group;
  const auto read = [&](int dim) {
    return load_float(group.source, move.from + (dim * group.source.column));
  };
  float factor = 1.0F;
  if (group.norm.data != nullptr) {
    float squares = 0.0F;
    TW_NO_UNROLL for (int dim = lane_index(); dim < group.width; dim += 32) {
      const float value = read(dim);
      squares += value * value;
    }
    TW_UNROLL for (int step = 1; step < 32; step *= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, step);
    }
    factor = rsqrtf((squares / static_cast<float>(group.width)) + transform.norm_eps);
  }
  const auto normalised = [&](int dim) {
    if (group.norm.data == nullptr) return read(dim);
    return read(dim) * factor *
           (load_float(group.norm, dim * group.norm.column) + transform.norm_offset);
  };
  const auto angle = [&](int column) {
    const Matrix& table = transform.cos_sin;
    return transform.in_table(position) ? load_float(table, table.offset(0, position, column))
                                        : NAN;
  };
  const auto write = [&](int dim, float value) {
    store_float(group.destination, move.to + (dim * group.destination.column),
                move.scale != 1.0F ? problem.scaled(value, move.scale) : value);
  };

  TW_NO_UNROLL for (int pair = lane_index(); pair < group.pairs; pair += 32) {
    const int first = transform.interleaved ? 2 * pair : pair;
    const int second = first + (transform.interleaved ? 1 : group.pairs);
    float a = normalised(first);
    float b = normalised(second);
    rotate_pair(a, b, angle(pair), angle(group.pairs + pair));
    write(first, a);
    write(second, b);
  }
  TW_NO_UNROLL for (int dim = (2 * group.pairs) + lane_index(); dim < group.width; dim += 32) {
    write(dim, normalised(dim));
  }
}

__global__ void __launch_bounds__(kThreads, 8)
    general_kernel(const __grid_constant__ AppendProblem problem) {
  if (!begin_token(problem)) return;
  const int token = token_of_cta();
  const HeadTransform& transform = problem.transform;
  const std::int64_t position = transform.pairs > 0 ? transform.positions.at(token) : -1;
  const Slot slot = find_slot(problem, token);
  const int heads = heads_to_move(problem, slot);
  TW_NO_UNROLL for (auto head = static_cast<int>((blockIdx.y * kWarps) + (threadIdx.x / 32));
                    head < heads; head += gridDim.y * kWarps) {
    move_head(problem, HeadMove(problem, token, head, slot), position);
  }
}

}  // namespace tilewright::cuda::append
