// How both append kernels begin. CTA 0 checks the lengths, and CTA t + 1 moves token t's heads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/damage.cuh"
#include "ops/append_attention/append.h"

namespace tilewright::cuda::append {

inline constexpr int kThreads = 128;

TW_DEVICE int token_of_cta() { return static_cast<int>(blockIdx.x) - 1; }

TW_DEVICE const void* address_of(const Indices& indices, std::int64_t row, int column = 0) {
  return static_cast<const std::byte*>(indices.data) +
         (((row * indices.row) + (column * indices.column)) * (indices.wide ? 8 : 4));
}

/// Past L1, so that a read before pdl_wait() leaves nothing stale there.
TW_DEVICE std::int64_t peek(const Indices& indices, int row) {
  const void* address = address_of(indices, row);
  return indices.wide ? __ldcg(static_cast<const std::int64_t*>(address))
                      : __ldcg(static_cast<const std::int32_t*>(address));
}

/// A decode step would wait for DRAM at each link from boundary to length to page, and from
/// position to angles. So while the previous kernel still runs, one warp fetches them into L2, on
/// the guess that token t is request t's only one.
TW_DEVICE void prefetch_for_decode(const AppendProblem& problem, int token) {
  constexpr int kCacheLine = 128;
  const AttentionProblem& attention = problem.attention;
  const HeadTransform& transform = problem.transform;
  if (threadIdx.x >= 32 || token >= attention.batch) return;
  const std::int64_t length = peek(attention.kv_lens, token);
  const std::int64_t position = transform.pairs > 0 ? peek(transform.positions, token) : -1;

  const auto prefetch_row = [](const Matrix& matrix, std::int64_t row, int columns) {
    const int bytes = size_of(matrix.dtype);
    const int byte = lane_index() * kCacheLine;
    if (matrix.data == nullptr || byte >= columns * bytes) return;
    ptx::prefetch(static_cast<const std::byte*>(matrix.data) + (row * matrix.row * bytes) + byte);
  };
  ptx::prefetch(address_of(attention.cu_seqlens_q, token + 1));
  prefetch_row(transform.q_norm, 0, attention.dim);
  prefetch_row(transform.k_norm, 0, attention.dim);
  if (transform.in_table(position)) prefetch_row(transform.cos_sin, position, 2 * transform.pairs);
  if (length > 0 && length <= attention.kv_rows) {
    const int column = (static_cast<int>(length) - 1) / problem.page_size;
    ptx::prefetch(address_of(attention.block_table, token, column));
  }
}

/// Waits for the previous kernel, and says whether this CTA has a token. Attention plans its tiles
/// as soon as it starts, so CTA 0 holds it back until the lengths are written.
TW_DEVICE bool begin_token(const AppendProblem& problem) {
  const int token = token_of_cta();
  if (token >= 0) prefetch_for_decode(problem, token);
  ptx::pdl_wait();
  if (token >= 0) {
    ptx::pdl_launch_dependents();
    return true;
  }
  TW_NO_UNROLL for (auto request = static_cast<int>((blockIdx.y * kThreads) + threadIdx.x);
                    request < problem.attention.batch; request += gridDim.y * kThreads) {
    problem.checked_lengths[request] = problem.checked_length(request);
  }
  return false;
}

/// For a whole CTA, with a thread to each request. Padding has no slot, nor has a token whose
/// request is wrong. The other requests do not overlap, so at most one thread finds it.
TW_DEVICE Slot find_slot(const AppendProblem& problem, int token) {
  const AttentionProblem& attention = problem.attention;
  bool is_damaged = false;
  const auto search = [&](Damage damage) {
    Slot slot;
    TW_NO_UNROLL for (auto request = static_cast<int>(threadIdx.x); request < attention.batch;
                      request += kThreads) {
      const std::int64_t begin = attention.cu_seqlens_q.at(request);
      const std::int64_t end = attention.cu_seqlens_q.at(request + 1);
      const std::int64_t length = attention.kv_lens.at(request);
      if (begin < 0 || end < begin || end > attention.q_rows) {
        is_damaged = true;
      } else if (begin <= token && token < end && end - begin <= length &&
                 length <= attention.kv_rows && !damage.touches(request + 1)) {
        slot = problem.slot(request, token, static_cast<int>(end), static_cast<int>(length));
      }
    }
    return slot;
  };
  Slot own = search({});
  if (__syncthreads_or(is_damaged) != 0) [[unlikely]] {
    own = search(warp_find_damage(attention.query_boundaries()));
  }

  __shared__ int3 found;
  if (own.page >= 0) found = {own.request, own.page, own.row};
  if (__syncthreads_or(own.page >= 0) == 0) return {};
  return {.request = found.x, .page = found.y, .row = found.z};
}

/// A token with no slot has only its queries.
TW_DEVICE int heads_to_move(const AppendProblem& problem, const Slot& slot) {
  return slot.page >= 0 ? problem.heads : problem.groups[AppendProblem::kKeys].first_head;
}

}  // namespace tilewright::cuda::append
