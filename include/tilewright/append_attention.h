// All that lies between a layer's QKV product and its output product, in one call. docs/api.md
// states the rules that all calls share.
#pragma once

#include <optional>

#include "tilewright/attention.h"
#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Token i of a request with q_len tokens becomes its key kv_len - q_len + i. A scale tensor has
/// one value, [Hkv] or [B,Hkv].
struct AppendAttentionArguments {
  TensorView q;                   ///< [T,H,D], in fp16, bf16 or fp32.
  TensorView k;                   ///< [T,Hkv,D], in q's type.
  TensorView v;                   ///< [T,Hkv,Dv], in q's type.
  TensorView k_cache;             ///< [pages,page_size,Hkv,D]
  TensorView v_cache;             ///< [pages,page_size,Hkv,Dv]
  TensorView cu_seqlens_q;        ///< [B+1]
  TensorView kv_lens;             ///< [B], with the new tokens counted.
  TensorView block_table;         ///< [B,max_pages]
  TensorView out;                 ///< [T,H,Dv]
  std::optional<TensorView> lse;  ///< [H,T], fp32

  std::optional<TensorView> positions;  ///< [T]: each token's row of `cos_sin`.
  std::optional<TensorView> cos_sin;    ///< [P,R]: the first R dims of q and k turn, as in rope().
  bool interleaved = false;

  std::optional<TensorView> q_norm;  ///< [D]: the weight of an RMS norm of each head, before RoPE.
  std::optional<TensorView> k_norm;  ///< [D]
  double norm_eps = 1e-6;
  double norm_offset = 0;  ///< Added to both weights.

  Scale k_scale = 1.0F;
  Scale v_scale = 1.0F;
  AttentionOptions options;
};

/// Normalises and turns the heads of q and k, appends k and v to the caches, and then does as
/// paged_attention(). q, k and v themselves are not changed.
TILEWRIGHT_API void append_attention(const AppendAttentionArguments& arguments,
                                     const Context& context = {});

}  // namespace tilewright
