// Writes new keys into a cache of shared keys on a GPU. A CTA takes a token, and each of its
// threads a chunk, so the threads that share a scale are neighbours in a warp.
#include <cfloat>
#include <cstdint>
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/sparse_cache/op.h"

namespace tilewright::cuda {
namespace {

/// The first `bytes` of the words, to their place in a page.
template <int Count>
TW_DEVICE void store_bytes(const KeyCache& cache, int page, std::int64_t at,
                           const std::uint32_t (&words)[Count], int bytes = 4 * Count) {
  std::byte* to = cache.page_start(page) + at;
  const bool takes_words =
      bytes == 4 * Count && cache.has_flat_pages() && reinterpret_cast<std::uintptr_t>(to) % 4 == 0;
  TW_UNROLL for (int word = 0; word < Count; ++word) {
    if (takes_words) {
      reinterpret_cast<std::uint32_t*>(to)[word] = words[word];
      continue;
    }
    TW_NO_UNROLL for (int i = 0; i < min(4, bytes - (4 * word)); ++i) {
      cache.byte_at(page, at + (4 * word) + i) = static_cast<std::byte>(words[word] >> (8 * i));
    }
  }
}

/// Of the finite values in `lanes` neighbouring threads.
TW_DEVICE float largest_finite(const float (&values)[kChunkSize], int lanes) {
  float amax = 0.0F;
  TW_UNROLL for (const float value : values) {
    if (fabsf(value) <= FLT_MAX) amax = fmaxf(amax, fabsf(value));
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

TW_DEVICE void encode(float (&values)[kChunkSize], const KeyCache& cache, Place place, int column) {
  const KeyFormat format = format_of(cache.layout);
  const int exponent = scale_exponent(largest_finite(values, format.group / kChunkSize));
  if (column >= format.dim) return;

  if (column < format.coded) {
    const float reciprocal = __int_as_float((254 - exponent) << 23);
    TW_UNROLL for (float& value : values) value *= reciprocal;
    store_bytes(cache, place.page, format.codes_at(place.row) + column,
                Chunk<Float8E4M3>::from(values).words);
  } else {
    store_bytes(cache, place.page, format.tail_at(place.row) + (2 * (column - format.coded)),
                Chunk<BFloat16>::from(values).words);
  }

  // The first thread of each group stores its scale. Where the tail has one, it is padding.
  const int at = column / format.group * format.scale_size;
  if (column % format.group != 0 || at >= format.scale_bytes()) return;
  const std::uint32_t biased = column < format.coded ? exponent : 0;
  const std::uint32_t scale[1] = {format.scale_size == 1 ? biased : biased << 23};
  store_bytes(cache, place.page, format.scales_at(place.row, cache.page_size.value()) + at, scale,
              format.scale_size);
}

__global__ void write_sparse_cache_kernel(const __grid_constant__ SparseWriteProblem problem) {
  pdl_prologue();
  const KeyCache& cache = problem.cache;
  const auto token = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(threadIdx.x) * kChunkSize;
  float values[kChunkSize];
  load_floats(values, problem.kv, problem.kv.offset(0, token, column), cache.dim - column);
  const int slot = problem.slot(token);
  if (slot < 0) return;

  const Place place = cache.place_of(slot);
  if (cache.is_plain()) {
    store_floats(values, cache.tensor, cache.offset(place, column), cache.dim - column);
  } else {
    encode(values, cache, place, column);
  }
}

class SparseWriteOperator final : public RowOperator<SparseWriteProblem> {
 public:
  SparseWriteOperator()
      : RowOperator({.name = "portable.write_sparse_cache", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const SparseWriteProblem& problem,
                            const Target& /*target*/) const override {
    return microseconds_to_move(1.0 * problem.tokens * problem.cache.dim *
                                (size_of(problem.kv.dtype) + size_of(problem.cache.tensor.dtype)));
  }

  void run(const SparseWriteProblem& problem, const Launch& launch) const override {
    const int threads = round_up(ceil_div(problem.cache.dim, kChunkSize), 32);
    launch_with_pdl(write_sparse_cache_kernel, grid_of(problem.tokens, threads), launch, problem);
  }
};

}  // namespace

void add_portable_operators(OperatorList<SparseWriteProblem>& list) {
  list.push_back(std::make_unique<SparseWriteOperator>());
}

}  // namespace tilewright::cuda
