// DeepSeek's sparse attention: an indexer picks each query's keys, and attention reads only those.
// docs/sparse.md has the caches' bytes, and docs/api.md the rules that all calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// How a cache [pages,P,1,*] holds its keys. All but the first are uint8.
enum class CacheLayout : std::uint8_t {
  kPlain,    ///< D floats for each token.
  kV32,      ///< 656 bytes for 576 dims.
  kV4,       ///< 584 bytes for 512 dims.
  kIndexer,  ///< 132 bytes for 128 dims.
};

/// Each query attends to the keys that it lists, in one softmax. All its heads share those keys,
/// and a key's first `value_dim` dims are its value.
struct SparseAttentionArguments {
  TensorView q;      ///< [T,H,D]: fp16 or bf16, or over a plain cache fp32.
  TensorView cache;  ///< [pages,P,1,D] in q's type, or bytes in `layout`.
  /// [T,k]. Slots, page * P + row. A negative one is no key; one that is listed twice counts twice.
  TensorView indices;
  TensorView out;                 ///< [T,H,value_dim], in q's type.
  std::optional<TensorView> lse;  ///< [H,T], fp32.
  /// [H,T], fp32: each row's largest logit, which is never its sink. It is -inf with no key.
  std::optional<TensorView> max_logits;
  CacheLayout layout = CacheLayout::kPlain;
  std::optional<std::int64_t> value_dim;  ///< By default 512, or D if that is less.
  std::optional<TensorView> lengths;      ///< [T]. How many entries of each row count.
  /// A second cache of the same layout, with its own page size and its own lists.
  std::optional<TensorView> extra_cache, extra_indices, extra_lengths;
  std::optional<double> scale;      ///< By default D^-0.5.
  std::optional<TensorView> sinks;  ///< [H]. One more logit for each head, with no value.
  bool batch_invariant = false;     ///< A query's bits do not depend on the other queries.
};

/// Rounds keys into a cache. Each scale is the least power of two that is at least 1e-4 and lets no
/// finite value saturate.
struct WriteSparseCacheArguments {
  TensorView kv;     ///< [T,D]: fp16, bf16 or fp32.
  TensorView cache;  ///< [pages,P,1,D] in those types or e4m3, or bytes in `layout`.
  TensorView slots;  ///< [T]. A negative slot is skipped.
  CacheLayout layout = CacheLayout::kPlain;
};

/// Query t scores the first visible[t] keys of its request by
/// sum over h of weights[t,h] * max(0, q[t,h] . key), in fp32, and lists the best.
struct IndexTopKArguments {
  TensorView q;             ///< [T,Hi,D]: fp16, bf16, fp32 or e4m3. Hi and D are at most 128.
  TensorView k_cache;       ///< [pages,P,1,D] in q's type, or bytes in kIndexer.
  TensorView weights;       ///< [T,Hi]: fp16, bf16 or fp32.
  TensorView cu_seqlens_q;  ///< [B+1]. Where each request's queries start, then their end.
  TensorView visible;       ///< [T]
  TensorView block_table;   ///< [B,max_pages]
  std::int64_t top_k = 0;
  /// [T,top_k], int32: ascending positions, then -1. A tie goes to the lower position.
  TensorView positions;
  CacheLayout layout = CacheLayout::kPlain;
  /// Lets an e4m3 q use fp8 tensor cores, which keep about 14 bits of each dot product.
  bool fast_accum = false;
};

TILEWRIGHT_API void sparse_attention(const SparseAttentionArguments& arguments,
                                     const Context& context = {});
TILEWRIGHT_API void write_sparse_cache(const WriteSparseCacheArguments& arguments,
                                       const Context& context = {});
TILEWRIGHT_API void index_top_k(const IndexTopKArguments& arguments, const Context& context = {});

}  // namespace tilewright
