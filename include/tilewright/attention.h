// Exact attention, forward only. docs/api.md states the rules that all of these calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A query at position p keeps the keys j with p - left <= j <= p + right; -1 leaves a side open.
/// Query i of a request sits at p = kv_len - q_len + i.
struct Window {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

/// A logit is `scale * q.k`, then capped, then lowered by ALiBi, then masked.
struct AttentionOptions {
  std::optional<bool> causal;   ///< By default, true for paged attention and false for the others.
  std::optional<double> scale;  ///< By default, 1 / sqrt(D).
  Window window;
  std::optional<double> softcap;           ///< x becomes softcap * tanh(x / softcap).
  std::optional<TensorView> sinks;         ///< [H]: one more logit, in the denominator only.
  std::optional<TensorView> alibi_slopes;  ///< [H] or [B,H]: subtracts slope * |p - j|.
  bool batch_invariant = false;            ///< A request's bits do not depend on its batch.
};

/// Requests of equal length. If q, k and v are e4m3, `out` is bf16. A scale tensor has one value,
/// [Hkv] or [B,Hkv].
struct AttentionArguments {
  TensorView q;                    ///< [B,H,Sq,D]
  TensorView k;                    ///< [B,Hkv,Sk,D]
  TensorView v;                    ///< [B,Hkv,Sk,Dv]
  TensorView out;                  ///< [B,H,Sq,Dv]
  std::optional<TensorView> lse;   ///< [B,H,Sq], fp32: receives each row's log-sum-exp.
  std::optional<TensorView> mask;  ///< Broadcasts to [B,H,Sq,Sk]. Bool: true keeps. Float: added.
  AttentionOptions options;
  Scale q_scale = 1.0F;
  Scale k_scale = 1.0F;
  Scale v_scale = 1.0F;
};

/// Requests of any lengths, packed end to end. Types and scales are as in AttentionArguments.
struct VarlenAttentionArguments {
  TensorView q;                   ///< [Tq,H,D]
  TensorView k;                   ///< [Tk,Hkv,D]
  TensorView v;                   ///< [Tk,Hkv,Dv]
  TensorView cu_seqlens_q;        ///< [B+1]: where each request's queries start.
  TensorView cu_seqlens_k;        ///< [B+1]: where its keys start.
  TensorView out;                 ///< [Tq,H,Dv]
  std::optional<TensorView> lse;  ///< [H,Tq], fp32
  AttentionOptions options;
  Scale q_scale = 1.0F;
  Scale k_scale = 1.0F;
  Scale v_scale = 1.0F;
};

/// Packed queries over keys and values that lie in pages of a pool. A scale tensor has one value,
/// [Hkv] or [B,Hkv].
struct PagedAttentionArguments {
  TensorView q;                   ///< [Tq,H,D]
  TensorView k_cache;             ///< [pages,page_size,Hkv,D]
  TensorView v_cache;             ///< [pages,page_size,Hkv,Dv]
  TensorView cu_seqlens_q;        ///< [B+1]
  TensorView kv_lens;             ///< [B]
  TensorView block_table;         ///< [B,max_pages]: each request's pages, in order.
  TensorView out;                 ///< [Tq,H,Dv]
  std::optional<TensorView> lse;  ///< [H,Tq], fp32
  Scale q_scale = 1.0F;
  Scale k_scale = 1.0F;
  Scale v_scale = 1.0F;
  Scale out_scale = 1.0F;
  AttentionOptions options;
  /// [Tq,W], with W at least the longest q_len. In place of the causal rule, row t says which of
  /// its request's last q_len keys query t sees. Bool: true keeps. Float: added.
  std::optional<TensorView> tree_mask;
};

struct WriteKvCacheArguments {
  TensorView k;        ///< [T,Hkv,D]
  TensorView v;        ///< [T,Hkv,Dv]
  TensorView k_cache;  ///< [pages,page_size,Hkv,D]
  TensorView v_cache;  ///< [pages,page_size,Hkv,Dv]
  TensorView slots;    ///< [T]: page * page_size + offset. A negative slot is skipped.
  Scale k_scale = 1.0F;
  Scale v_scale = 1.0F;
};

/// Two results for the same queries over disjoint keys, in the dense or the packed layout.
struct MergeAttentionArguments {
  TensorView out_a;
  TensorView lse_a;
  TensorView out_b;
  TensorView lse_b;
  TensorView out;
  TensorView lse;
};

TILEWRIGHT_API void attention(const AttentionArguments& arguments, const Context& context = {});

TILEWRIGHT_API void varlen_attention(const VarlenAttentionArguments& arguments,
                                     const Context& context = {});

TILEWRIGHT_API void paged_attention(const PagedAttentionArguments& arguments,
                                    const Context& context = {});

/// Stores new keys and values in their slots, divided by the scales and rounded to the cache's
/// type.
TILEWRIGHT_API void write_kv_cache(const WriteKvCacheArguments& arguments,
                                   const Context& context = {});

/// Gives the result that one call over both sets of keys would have given.
TILEWRIGHT_API void merge_attention(const MergeAttentionArguments& arguments,
                                    const Context& context = {});

}  // namespace tilewright
