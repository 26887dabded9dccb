// The second kernel of the portable split-KV. It sums each row's splits in a fixed order, and adds
// any sink. A few neighbouring lanes share the splits of one chunk of a row.
#pragma once

#include <cstdint>

#include "core/bits.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "ops/attention/portable/plan.h"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::portable {

inline constexpr int kCombineThreads = 128;

TW_HOST_DEVICE int combining_lanes(const Plan& plan) {
  return min(1 << (64 - leading_zeros(plan.splits.count - 1)), 32);
}

TW_HOST_DEVICE std::int64_t combining_threads(const Plan& plan) {
  return std::int64_t{plan.splits.rows} * (plan.splits.pitch / kChunkSize) * combining_lanes(plan);
}

template <class Reduce>
TW_DEVICE float across_lanes(int lanes, float x, Reduce reduce) {
  TW_NO_UNROLL for (int apart = 1; apart < lanes; apart *= 2) {
    x = reduce(x, __shfl_xor_sync(kAllLanes, x, apart));
  }
  return x;
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ Plan plan) {
  const AttentionProblem& problem = plan.problem;
  const Splits& splits = plan.splits;
  const int lanes = combining_lanes(plan);
  const auto thread = static_cast<int>((blockIdx.x * kCombineThreads) + threadIdx.x);
  const int chunks = splits.pitch / kChunkSize;
  const int row = min(thread / lanes / chunks, splits.rows - 1);
  const int column = thread / lanes % chunks * kChunkSize;
  const auto* denominators = reinterpret_cast<const Denominator*>(splits.denominators) + row;
  pdl_prologue();

  float peak = -INFINITY;
  for (int split = thread % lanes; split < splits.count; split += lanes) {
    peak = fmaxf(peak, denominators[split * splits.rows].peak);
  }
  peak = across_lanes(lanes, peak, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0.0F;
  float values[kChunkSize] = {};
  for (int split = thread % lanes; split < splits.count; split += lanes) {
    const Denominator own = denominators[split * splits.rows];
    const float weight =
        own.sum * (own.peak == peak ? 1.0F : ptx::exp2((own.peak - peak) * ptx::kLog2E));
    float added[kChunkSize];
    reinterpret_cast<const Chunk<float>&>(*splits.values_of(split, row, column)).to(added);
    sum += weight;
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) values[i] = fmaf(weight, added[i], values[i]);
  }
  const auto add = [](float a, float b) { return a + b; };
  sum = across_lanes(lanes, sum, add);
  TW_UNROLL for (float& value : values) value = across_lanes(lanes, value, add);
  if (thread % lanes != 0 || thread >= combining_threads(plan)) return;

  const int query = row % problem.q_rows;
  const int head = row / problem.q_rows % problem.heads;
  const int request = row / problem.q_rows / problem.heads;
  const bool is_padding = sum < 0;
  RowTotal total = RowTotal::of({.peak = peak, .sum = is_padding ? 0.0F : sum});
  if (problem.sinks.data != nullptr && !is_padding) {
    total.add_sink(load_float(problem.sinks, problem.sinks.offset(0, head)));
  }
  TW_UNROLL for (float& value : values) value = is_padding ? 0.0F : value * total.factor;
  store_floats(values, problem.out, problem.out.offset(request, head, query, column),
               problem.value_dim - column);
  if (problem.lse.data != nullptr && column == 0) {
    static_cast<float*>(problem.lse.data)[problem.lse.offset(request, head, query)] = total.lse;
  }
}

}  // namespace tilewright::cuda::portable
