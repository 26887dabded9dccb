// Requests with a common prefix share its pages, and one may read what another appends in the same
// call. No CTA waits for another, so each looks for that case, and then stores those keys itself.
#pragma once

#include "ops/attention/hopper/decode/work.cuh"

namespace tilewright::cuda::decode {

/// Where the other requests' tokens go, in shared memory. For a whole CTA, with a sync between
/// calls.
struct alignas(16) OtherTokens {
  static constexpr int kNoPage = -1;

  int pages[kMaxTokens];
  Slot slots[kMaxTokens];

  TW_DEVICE void clear() {
    TW_NO_UNROLL for (int token = threadIdx.x; token < kMaxTokens; token += blockDim.x) {
      pages[token] = kNoPage;
    }
  }

  /// A thread to each request. The last threads go first, as the first ones have heads to turn.
  TW_DEVICE void list(const Params& params, const Pack& pack, const Query& query) {
    const AttentionProblem& problem = params.attention;
    TW_NO_UNROLL for (int request = blockDim.x - 1 - threadIdx.x; request < problem.batch;
                      request += blockDim.x) {
      const int start = params.cu_seqlens_q.at(request);
      const int end = params.cu_seqlens_q.at(request + 1);
      const int kv_len = params.kv_lens.at(request);
      if (request == query.request || start < 0 || end < start || end > problem.q_rows ||
          kv_len < end - start || kv_len > problem.kv_rows) {
        continue;
      }
      TW_NO_UNROLL for (int token = start; token < end; ++token) {
        const int key = kv_len - end + token;
        const int page = params.block_table.at(request, key / params.page_size);
        pages[token] = page;
        slots[token] = slot_on(params, pack, page, key);
      }
    }
  }

  /// Whether this thread's share of the query's pages includes one of theirs.
  [[nodiscard]] TW_DEVICE bool touch(const Params& params, const Query& query) const {
    constexpr int kInFlight = 4;
    const int last = query.keys.size() > 0 ? (query.keys.end - 1) / params.page_size : -1;
    bool found = false;
    TW_NO_UNROLL for (int first = (query.keys.begin / params.page_size) + threadIdx.x;
                      first <= last; first += kInFlight * blockDim.x) {
      int own[kInFlight];
      TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
        own[i] = params.block_table.at(query.request, min<int>(first + (i * blockDim.x), last));
      }
      TW_NO_UNROLL for (int token = 0; token < params.attention.q_rows; token += 4) {
        const int4 four = *reinterpret_cast<const int4*>(pages + token);
        TW_UNROLL for (const int page : own) {
          found |= (page == four.x) | (page == four.y) | (page == four.z) | (page == four.w);
        }
      }
    }
    return found;
  }

  [[nodiscard]] TW_DEVICE Slot slot_of(int token) const {
    return pages[token] == kNoPage ? kNoSlot : slots[token];
  }
};

}  // namespace tilewright::cuda::decode
