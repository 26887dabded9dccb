// The decode kernel: split-KV attention and its combine, in one launch. With few requests this is a
// chain of latencies, so the kernel is short, makes no plan, and is small enough to start beside
// the GEMM before it and the one after it.
//
// A cluster takes one token's query heads of one KV head, and each of its warps every so-manyth
// block of keys. docs/kernels/step.md explains the design.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "ops/attention/hopper/decode/combine.cuh"

namespace tilewright::cuda::decode {

/// The previous kernel seldom writes the lengths, pages or old keys. So fetch those into L2 while
/// it runs (PDL): nothing can go stale there, and a wrong guess costs only time.
template <int Dim>
TW_DEVICE void prefetch_blocks(const Params& params, const Pack& pack, const Query& guess) {
  const Strided& cache = lane_index() < kBlockKeys ? params.attention.k : params.attention.v;
  const int step = params.partials() * kBlockKeys;
  int key = first_own_key(pack, guess);
  TW_NO_UNROLL for (int n = 0; n < params.early_blocks && key < guess.keys.end; ++n, key += step) {
    const Slot slot = slots_of_block(params, pack, guess, key);
    TW_UNROLL for (int chunk = 0; chunk < Dim / kChunkSize; chunk += 8) {
      if (slot != kNoSlot) ptx::prefetch(static_cast<const uint4*>(cache.data) + slot + chunk);
    }
  }
}

/// Of each thread. An SM then holds 16, 12 or 8 warps, and the first two beside a GEMM's CTA.
constexpr int registers_for(int dim) { return dim == 64 ? 96 : dim == 128 ? 144 : 255; }

/// Kernels<Element, Dim>::kKernel, for a type and a head dim that the kernel takes.
template <template <class, int> class Kernels>
auto instance_for(DType dtype, int dim) {
  const auto with = [dim]<class Element>(Element) {
    if (dim == 64) return Kernels<Element, 64>::kKernel;
    return dim == 128 ? Kernels<Element, 128>::kKernel : Kernels<Element, 256>::kKernel;
  };
  return dtype == DType::kFloat16 ? with(Half()) : with(BFloat16());
}

/// `tokens` brings the queries into shared memory: as they are, or as append_attention turns them.
template <class Element, int Dim, class Tokens>
TW_DEVICE void attend(const Params& params, const Pack& pack, const Tokens& tokens) {
  __shared__ Queries<Element, Dim> queries;
  __shared__ CombineStorage<Dim> storage;
  extern __shared__ float4 partial_results[];
  const Combine<Element, Dim> combine(params, pack, storage, partial_results);

  if (threadIdx.x == 0) combine.open();
  __syncthreads();
  ptx::cluster_sync_after_init();
  if (pack.warp == 0) tokens.prefetch();

  // One loop for the guess and for the truth, so that the second finds its instructions cached.
  const int step = params.partials() * kBlockKeys;
  Query query;
  TW_NO_UNROLL for (bool guesses = true;; guesses = false) {
    query = Query::find(params, pack.token, Tokens::kAppends);
    if (!guesses) break;
    prefetch_blocks<Dim>(params, pack, query);
    if (query.keys.size() <= params.handoff_blocks * step) ptx::pdl_launch_dependents();
    ptx::pdl_wait();
    ptx::invalidate_l1();
  }

  const int end = query.keys.end;
  const int handoff = end - (params.handoff_blocks * step);
  int key = first_own_key(pack, query);
  const Slot first_slots = slots_of_block(params, pack, query, key);
  Slot slots = slots_of_block(params, pack, query, key + step);

  // A first block of old keys travels while the queries do.
  WarpAttention<Element, Dim> attention(params);
  const auto load_first_block = [&] {
    attention.load_keys(first_slots);
    attention.load_values(first_slots);
  };
  const bool is_old = !Tokens::kAppends || key + kBlockKeys <= query.first_new_key;
  if (key < end && is_old) load_first_block();
  const bool changed = tokens.prepare(query, queries);
  if (key < end && (!is_old || changed)) load_first_block();

  TW_NO_UNROLL for (; key < end; key += step) {
    const bool goes_on = key + step < end;
    const Slot later_slots = slots_of_block(params, pack, query, key + (2 * step));
    if (key >= handoff) ptx::pdl_launch_dependents();
    attention.score(queries);
    if (goes_on) attention.load_keys(slots);
    attention.accumulate(end - key);
    if (goes_on) attention.load_values(slots);
    slots = later_slots;
  }
  combine.run(attention.finish(query.kind == Query::kPoisoned), query);
}

}  // namespace tilewright::cuda::decode
