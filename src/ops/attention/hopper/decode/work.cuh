// What a cluster works on, one token's pack of query heads, and where its keys lie.
#pragma once

#include <cstdint>

#include "cuda/tile/chunk.cuh"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/hopper/decode/params.h"

namespace tilewright::cuda::decode {

// The grid is (split, token and pack), and a cluster is one pack's splits.
TW_DEVICE int split_index() { return static_cast<int>(blockIdx.x); }

/// A pack's heads, in shared memory. The padding spreads their rows over the banks.
template <class Element, int Dim>
using Queries = Chunk<Element>[kPackedHeads][(Dim / kChunkSize) + 4];

struct Pack {
  int token, kv_head, first_head, heads;
  int warp, partial;  ///< This warp's index in the CTA, and in the cluster.

  explicit TW_DEVICE Pack(const Params& params) {
    const auto index = static_cast<int>(blockIdx.y);
    const int pack = index % params.packs;
    const int group = params.group_size;
    const int in_group = pack % params.packs_per_kv_head * kPackedHeads;
    token = index / params.packs;
    kv_head = pack / params.packs_per_kv_head;
    first_head = (kv_head * group) + in_group;
    heads = min(group - in_group, kPackedHeads);
    warp = uniform(static_cast<int>(threadIdx.x / 32));
    partial = (split_index() << params.warp_shift) + warp;
  }
};

/// The token's place in its request. Padding, and a request whose lengths are wrong, see no keys.
struct Query {
  enum Kind : int { kReal, kPadding, kPoisoned };

  int kind = kReal;
  int request = 0;
  int position = 0, first_new_key = 0;
  Range keys;

  /// For a whole warp. Whatever the index tensors hold, the result lies inside the data tensors.
  /// If the request's tokens are to be appended, it is wrong to have fewer keys than those.
  static TW_DEVICE Query find(const Params& params, int token, bool appends) {
    const AttentionProblem& problem = params.attention;
    // As a rule the token is the only one of request number `token`, and no boundary is wrong.
    int kv_len = params.kv_lens.at(min(token, problem.batch - 1));
    bool is_usual = token < problem.batch && kv_len > 0 && kv_len <= problem.kv_rows;
    TW_NO_UNROLL for (int first = 0; first < problem.batch; first += 32) {
      const int i = min(first + lane_index(), problem.batch - 1);
      const int start = params.cu_seqlens_q.at(i);
      const int end = params.cu_seqlens_q.at(i + 1);
      is_usual &= 0 <= start && start <= end && end <= problem.q_rows &&
                  (i != token || (start == token && end == token + 1));
    }
    Query query{.request = token, .position = kv_len - 1, .first_new_key = kv_len - 1};
    if (!__all_sync(kAllLanes, is_usual)) [[unlikely]] {
      query = search(problem, token, appends, kv_len);
    }
    if (query.kind == kReal) query.keys = problem.band.keys(query.position, kv_len);
    query.keys = {uniform(query.keys.begin), uniform(query.keys.end)};
    query.first_new_key = uniform(query.first_new_key);
    return query;
  }

 private:
  static TW_DEVICE Query search(const AttentionProblem& problem, int token, bool appends,
                                int& kv_len) {
    const Boundaries boundaries = problem.query_boundaries();
    const Damage damage = warp_find_damage(boundaries);
    int passed = 0;
    TW_NO_UNROLL for (int i = lane_index(); i < boundaries.count; i += 32) {
      passed += boundaries.end_of(i, damage) <= token ? 1 : 0;
    }
    const int segment = __reduce_add_sync(kAllLanes, passed);
    if (problem.is_poisoned(segment, damage)) return {.kind = kPoisoned};
    if (problem.is_padding(segment)) return {.kind = kPadding};
    const Request request = problem.request(segment - 1);
    kv_len = request.kv_len;
    return {.kind = appends && request.kv_len < request.q_len ? kPoisoned : kReal,
            .request = segment - 1,
            .position = request.position(token - request.q_start),
            .first_new_key = request.position(0)};
  }
};

TW_DEVICE Slot slot_on(const Params& params, const Pack& pack, int page, int key) {
  const Rows& cache = params.cache;
  const Slot in_page = (pack.kv_head * cache.head) + (key % params.page_size * cache.row);
  return page >= 0 && page < params.attention.pages ? (page * cache.page) + in_page : kNoSlot;
}

TW_DEVICE Slot slot_of(const Params& params, const Pack& pack, const Query& query, int key) {
  return slot_on(params, pack, params.block_table.at(query.request, key / params.page_size), key);
}

/// The cluster's warps take blocks of keys in turn. This is where the warp's first one starts.
TW_DEVICE int first_own_key(const Pack& pack, const Query& query) {
  return query.keys.begin + (pack.partial * kBlockKeys);
}

/// Lane i gets the slot of a block's key i % 16. Places past the last key repeat it.
TW_DEVICE Slot slots_of_block(const Params& params, const Pack& pack, const Query& query,
                              int first_key) {
  if (first_key >= query.keys.end) return 0;
  return slot_of(params, pack, query,
                 min(first_key + (lane_index() % kBlockKeys), query.keys.end - 1));
}

}  // namespace tilewright::cuda::decode
