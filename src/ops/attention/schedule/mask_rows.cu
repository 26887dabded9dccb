// A CTA sums up one row of a mask at a time. A key is hidden by False or -inf, and is left as it is
// by True or 0.
#include <cstdint>

#include "cuda/pdl.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/schedule/mask_rows.h"

namespace tilewright::cuda::schedule {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kMostCtas = 1 << 20;

struct MaskJob {
  Strided mask;
  MaskRows rows;
  int heads, queries, keys;
};

/// Of some keys of a row.
struct Tally {
  int begin = kMaxLength, end = 0;  ///< Of those that are not hidden.
  int untouched = 0;
  Stretches stretches;

  TW_DEVICE void add(const Tally& other) {
    begin = min(begin, other.begin);
    end = max(end, other.end);
    untouched += other.untouched;
    stretches.add(other.stretches);
  }
};

/// For a few keys of one stretch, which the mask treats alike.
TW_DEVICE Tally tally_of_run(const MaskJob& job, Range keys, bool hidden, bool biased) {
  const std::uint64_t bit = std::uint64_t{1} << (keys.begin >> job.rows.shift);
  if (hidden) return {.stretches = {.touched = bit}};
  return {.begin = keys.begin,
          .end = keys.end,
          .untouched = biased ? 0 : keys.end - keys.begin,
          .stretches = {.seen = bit, .touched = biased ? bit : 0}};
}

TW_DEVICE Tally tally_of(const MaskJob& job, std::int64_t row, int key) {
  const Strided& mask = job.mask;
  const std::int64_t offset = row + (key * mask.column);
  const bool is_bool = mask.dtype == DType::kBool;
  const float bias = is_bool ? 0.0F : load_float(mask, offset);
  const bool hidden =
      is_bool ? static_cast<const std::uint8_t*>(mask.data)[offset] == 0 : bias == -INFINITY;
  return tally_of_run(job, {key, key + 1}, hidden, bias != 0.0F);
}

/// A word of a mask's values that all hide their keys, and one whose values all leave them alone.
struct Words {
  std::uint32_t hiding, leaving;
};

TW_DEVICE Words words_of(DType dtype) {
  if (dtype == DType::kBool) return {.hiding = 0, .leaving = 0x01010101};
  const std::uint32_t infinite = dtype == DType::kFloat16    ? 0xFC00FC00
                                 : dtype == DType::kBFloat16 ? 0xFF80FF80
                                                             : 0xFF800000;
  return {.hiding = infinite, .leaving = 0};
}

/// The thread's part of a row. Values come 16 bytes at a time, which are nearly always all alike.
TW_DEVICE Tally own_tally(const MaskJob& job, std::int64_t row) {
  const Strided& mask = job.mask;
  const int size = size_of(mask.dtype);
  const int vector_keys = static_cast<int>(sizeof(uint4)) / size;
  const auto [hiding, leaving] = words_of(mask.dtype);
  const auto* bytes = static_cast<const std::byte*>(mask.data) + (row * size);
  const bool has_vectors = mask.dtype != DType::kFloat64 && mask.column == 1 &&
                           reinterpret_cast<std::uintptr_t>(bytes) % sizeof(uint4) == 0;
  const int vectors = has_vectors ? job.keys / vector_keys : 0;
  Tally tally;
  for (int first = static_cast<int>(threadIdx.x); first < vectors; first += 4 * kThreads) {
    uint4 loaded[4];
    TW_UNROLL for (int i = 0; i < 4; ++i) {
      loaded[i] = reinterpret_cast<const uint4*>(bytes)[min(first + (i * kThreads), vectors - 1)];
    }
    TW_UNROLL for (int i = 0; i < 4; ++i) {
      if (first + (i * kThreads) >= vectors) break;
      const auto [x, y, z, w] = loaded[i];
      const int key = (first + (i * kThreads)) * vector_keys;
      if (x == y && x == z && x == w && (x == leaving || x == hiding)) {
        tally.add(tally_of_run(job, {key, key + vector_keys}, x == hiding, /*biased=*/false));
      } else {
        _Pragma("unroll 4") for (int j = 0; j < vector_keys; ++j)
            tally.add(tally_of(job, row, key + j));
      }
    }
  }
  _Pragma("unroll 4") for (int key = (vectors * vector_keys) + static_cast<int>(threadIdx.x);
                           key < job.keys; key += kThreads) {
    tally.add(tally_of(job, row, key));
  }
  return tally;
}

/// Valid in thread 0.
TW_DEVICE Tally sum_up_row(const MaskJob& job, std::int64_t row, Tally* of_warps) {
  if (job.mask.dtype != DType::kBool) {  // A bias mostly shows itself at the ends, unread.
    Tally ends = tally_of(job, row, 0);
    ends.add(tally_of(job, row, job.keys - 1));
    if (ends.begin == 0 && ends.end == job.keys && ends.untouched < 2) {
      return {.begin = 0, .end = job.keys, .stretches = {.seen = ~0ULL, .touched = ~0ULL}};
    }
  }
  const Tally own = own_tally(job, row);
  Tally all{.begin = __reduce_min_sync(kAllLanes, own.begin),
            .end = __reduce_max_sync(kAllLanes, own.end),
            .untouched = static_cast<int>(__reduce_add_sync(kAllLanes, own.untouched)),
            .stretches = across_warp(own.stretches)};
  __syncthreads();  // The last row's have been read.
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = all;
  __syncthreads();
  if (threadIdx.x == 0) {
    TW_UNROLL for (int warp = 1; warp < kWarps; ++warp) all.add(of_warps[warp]);
  }
  return all;
}

TW_DEVICE MaskRow run_of(const Tally& row) {
  if (row.end == 0) return {0, 0};
  return {row.untouched == row.end - row.begin ? row.begin : ~row.begin, row.end};
}

__global__ void __launch_bounds__(kThreads) mask_rows_kernel(const __grid_constant__ MaskJob job) {
  __shared__ alignas(Tally) std::byte of_warps[kWarps * sizeof(Tally)];
  pdl_prologue();
  for (std::int64_t index = blockIdx.x; index < job.rows.count; index += gridDim.x) {
    const std::int64_t of_head = index / job.queries;
    const Tally row = sum_up_row(
        job, job.mask.offset(of_head / job.heads, of_head % job.heads, index % job.queries),
        reinterpret_cast<Tally*>(of_warps));
    if (threadIdx.x == 0) {
      job.rows.data[index] = run_of(row);
      job.rows.stretches[index] = row.stretches;
    }
  }
}

}  // namespace

void sum_up_mask(const AttentionProblem& problem, const MaskRows& rows, const Launch& launch) {
  launch_with_pdl(mask_rows_kernel, grid_of(min<std::int64_t>(rows.count, kMostCtas), kThreads),
                  launch,
                  {.mask = problem.mask,
                   .rows = rows,
                   .heads = rows.head != 0 ? problem.heads : 1,
                   .queries = rows.query != 0 ? problem.q_rows : 1,
                   .keys = problem.kv_rows});
}

}  // namespace tilewright::cuda::schedule
