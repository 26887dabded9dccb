// The kernels before and after a slab's scoring. In each, a CTA takes a query.
#pragma once

#include "cuda/pdl.cuh"
#include "ops/index_top_k/portable/radix_select.cuh"

namespace tilewright::cuda::indexer {

inline constexpr int kClearThreads = 128;

static __global__ void __launch_bounds__(kClearThreads)
    clear_header_kernel(const __grid_constant__ Params params) {
  auto* header = reinterpret_cast<uint4*>(
      &params.tally_of(params.slab.queries.begin + static_cast<int>(blockIdx.x)));
  const auto vectors = static_cast<int>(header_bytes(params.splits.value()) / sizeof(uint4));
  pdl_prologue();
  for (auto i = static_cast<int>(threadIdx.x); i < vectors; i += kClearThreads) header[i] = {};
}

/// For a whole CTA.
TW_DEVICE bool sees_a_bad_page(const IndexProblem& problem, const Query& query) {
  const int columns = ceil_div(query.keys, problem.cache.page_size.value());
  bool found = false;
#pragma unroll 8
  for (auto column = static_cast<int>(threadIdx.x); column < columns; column += kSelectThreads) {
    found |= problem.page(query.request, column) < 0;
  }
  return __syncthreads_or(found) != 0;
}

/// Chooses among the candidates that the sieves have let through.
static __global__ void __launch_bounds__(kSelectThreads, 2)
    select_kernel(const __grid_constant__ Params params) {
  __shared__ RadixSelect::Storage storage;
  pdl_prologue();
  const IndexProblem& problem = params.problem;
  const Slab& slab = params.slab;
  const int index = slab.queries.begin + static_cast<int>(blockIdx.x);
  const Query query = locate(problem, index);
  const bool has_ended = slab.keys.begin > 0 && query.keys <= slab.keys.begin;
  if (has_ended) return;

  const bool carries_on = query.keys > slab.keys.end;
  const bool is_poisoned = query.is_poisoned || (!carries_on && sees_a_bad_page(problem, query));
  if (is_poisoned || query.keys <= problem.top_k) {
    for (auto rank = static_cast<int>(threadIdx.x); rank < problem.top_k; rank += kSelectThreads) {
      const int kept = rank < query.keys ? rank : -1;
      problem.position(index, rank) = is_poisoned ? static_cast<int>(nan_bits(4)) : kept;
    }
    return;
  }

  RadixSelect(params, index, storage).run(problem.top_k, [&](int nth, Candidate candidate) {
    if (carries_on) {
      params.rows[params.row_of(index) + nth] = candidate;
    } else {
      problem.position(index, nth) = candidate.position;
    }
  });
}

}  // namespace tilewright::cuda::indexer
