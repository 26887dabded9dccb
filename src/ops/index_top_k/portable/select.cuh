// Reduces each row of a slab to its best keys. One CTA takes a row. If that is longer than a chunk,
// a CTA for each chunk first cuts it down to a shortlist: its best scores, and then their places.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/pdl.cuh"
#include "ops/index_top_k/portable/radix_select.cuh"

namespace tilewright::cuda::indexer {

TW_DEVICE RadixSelect::Storage& select_storage() {
  extern __shared__ __align__(16) std::byte select_memory[];
  return *reinterpret_cast<RadixSelect::Storage*>(select_memory);
}

/// A query that keeps all that it sees has none.
TW_DEVICE int count_scores(const Params& params, int visible) {
  return visible > params.problem.top_k
             ? params.slab.carried + params.slab.keys_below(visible).size()
             : 0;
}

/// For a whole CTA, and in place: nothing moves up, and each pass reads all its entries before it
/// writes one.
template <class Read, class Write>
TW_DEVICE void move_down(int count, Read read, Write write) {
  TW_NO_UNROLL for (int first = 0; first < count; first += kSelectThreads) {
    const int nth = first + static_cast<int>(threadIdx.x);
    const auto entry = read(select_storage().kept[min(nth, count - 1)]);
    __syncthreads();
    if (nth < count) write(nth, entry);
  }
}

/// The grid is (row, chunk).
static __global__ void __launch_bounds__(kSelectThreads)
    shortlist_kernel(const __grid_constant__ Params params) {
  pdl_prologue();
  const int query = params.slab.queries.begin + static_cast<int>(blockIdx.x);
  const int top_k = params.problem.top_k;
  const int first = static_cast<int>(blockIdx.y) * kChunkKeys;
  const int all = count_scores(params, params.problem.keys_of(query));
  if (all <= max(first, kChunkKeys)) return;
  const Scores chunk{.row = params.row_of(query) + first, .count = min(all - first, kChunkKeys)};
  RadixSelect(chunk, select_storage()).run(min(top_k, chunk.count), [&](int, int count) {
    move_down(
        count, [&](int place) { return chunk.row[place]; },
        [&](int nth, Rank rank) { chunk.row[nth] = rank; });
    for (auto nth = static_cast<int>(threadIdx.x); nth < count; nth += kSelectThreads) {
      chunk.row[top_k + nth] = first + select_storage().kept[nth];
    }
  });
}

/// For a whole CTA.
TW_DEVICE bool sees_a_bad_page(const IndexProblem& problem, const Query& query) {
  const int columns = ceil_div(query.keys, problem.cache.page_size.value());
  bool found = false;
#pragma unroll 4
  for (auto column = static_cast<int>(threadIdx.x); column < columns; column += kSelectThreads) {
    found |= problem.page(query.request, column) < 0;
  }
  return __syncthreads_or(found) != 0;
}

TW_DEVICE Scores candidates_of(const Params& params, int query) {
  const int top_k = params.problem.top_k;
  const int all = count_scores(params, params.problem.keys_of(query));
  if (!params.slab.has_shortlists || all <= kChunkKeys)
    return {.row = params.row_of(query), .count = all};
  return {.row = params.row_of(query),
          .count = (all / kChunkKeys * top_k) + min(all % kChunkKeys, top_k),
          .shortlist = &params.top_k};
}

static __global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ Params params) {
  pdl_prologue();
  const IndexProblem& problem = params.problem;
  const Slab& slab = params.slab;
  const int index = slab.queries.begin + static_cast<int>(blockIdx.x);
  const Scores scores = candidates_of(params, index);
  RadixSelect selection(scores, select_storage());
  const Query query = locate(problem, index);
  if (slab.carried > 0 && query.keys <= slab.keys.begin) return;  // An earlier slab was its last.

  const bool carries_on = query.keys > slab.keys.end;
  const bool is_poisoned = query.is_poisoned || (!carries_on && sees_a_bad_page(problem, query));
  if (is_poisoned || query.keys <= problem.top_k) {
    for (auto rank = static_cast<int>(threadIdx.x); rank < problem.top_k; rank += kSelectThreads) {
      const int kept = rank < query.keys ? rank : -1;
      problem.position(index, rank) = is_poisoned ? static_cast<int>(nan_bits(4)) : kept;
    }
    return;
  }

  struct Entry {
    int position;
    Rank rank;
  };
  int kept = 0;
  selection.run(problem.top_k, [&](int first, int count) {
    const auto read = [&](int in_chunk) {
      const int place = scores.place_of(first + in_chunk);
      const int from =
          scores.shortlist != nullptr ? static_cast<int>(scores.row[place + problem.top_k]) : place;
      return Entry{from < slab.carried ? problem.position(index, from)
                                       : slab.keys.begin + from - slab.carried,
                   carries_on ? scores.row[place] : 0};
    };
    move_down(count, read, [&](int nth, Entry entry) {
      problem.position(index, kept + nth) = entry.position;
      if (carries_on) scores.row[kept + nth] = entry.rank;
    });
    kept += count;
  });
}

}  // namespace tilewright::cuda::indexer
