"""FlashAttention-3's forward functions, with the keywords that vLLM's and SGLang's forks add.

docs/moving-from-flash-attn.md lists the differences, and the arguments that only tune the original.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._parameters import FLOAT8
from tilewright.integrations import _flash, _kvcache, _qv
from tilewright.integrations._arguments import (
    FLOATS,
    descales,
    flash_options,
    refuse,
    refuse_dropout,
    require_layout,
    require_output,
)
from tilewright.integrations._indices import lengths_between

__all__ = [
    "compile_flash_attn_varlen_func_from_specs",
    "fa_version_unsupported_reason",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]

# vLLM's module says which of its builds loaded. Here every version runs the same kernels.
FA2_AVAILABLE = FA3_AVAILABLE = FA4_AVAILABLE = True
# vLLM also reaches these functions through a submodule of that name.
flash_attn_interface = sys.modules[__name__]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [B,S,heads,D]. As in the original, `return_attn_probs` adds only the LSE."""
    if qv is not None:
        _qv.require_joinable(q, k, v, qv)
        q, k, v = _qv.join(q, k, v, qv)
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(
        descales((q, k, v), (q_descale, k_descale, v_descale)), return_lse=return_attn_probs
    )
    out = _contiguous_output(q, v)
    return _results(_flash.dense(q, k, v, options, chunk=attention_chunk, out=out))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv` of [B,S,3,H,D], or of [B,S,H+2*Hkv,D] with `num_heads_q`."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q and num_heads_q in range(qkv.shape[2] - 2, 0, -2):
        q, k, v = qkv.tensor_split((num_heads_q, (qkv.shape[2] + num_heads_q) // 2), dim=2)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}, but qkv must be "
            "[B,S,3,H,D], or [B,S,num_heads_q+2*Hkv,D]"
        )
    options = (None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, *options, return_attn_probs=return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    q_v: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    fa_version: int = 3,
    ver: int = 3,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    output_scale: Tensor | None = None,
    only_qv: bool = False,
    score_mod: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attention over [tokens,heads,D]. With a block table, `k` and `v` are paged caches.

    `num_splits` has vLLM's default, since 1 keeps a long request from using the whole GPU.
    """
    _require_versions(fa_version=fa_version, ver=ver)
    refuse_dropout("dropout_p", dropout_p)
    refuse(
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
        cp_tot_seqused_k=cp_tot_seqused_k is not None,
        output_scale=output_scale is not None,
        only_qv=only_qv,
        score_mod=score_mod is not None,
        mask_mod=mask_mod is not None,
        block_sparse_tensors=block_sparse_tensors is not None,
        aux_tensors=aux_tensors is not None,
        aux_tensor_leading_dims=aux_tensor_leading_dims is not None,
        dynamic_causal=dynamic_causal is not None,
        gather_kv_indices=gather_kv_indices is not None,
        gather_kv_valid_length=gather_kv_valid_length is not None,
    )
    if (qv := _either(qv=qv, q_v=q_v)) is not None:
        _qv.require_joinable(q, k, v, qv, "qv" if q_v is None else "q_v")
        if q_v is not None and softmax_scale is None:
            softmax_scale = q.shape[-1] ** -0.5  # vLLM's default leaves out q_v's dims.
        q, k, v = _qv.join(q, k, v, qv)
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(
        descales((q, k, v), (q_descale, k_descale, v_descale)),
        sinks=_either(sinks=sinks, s_aux=s_aux),
        alibi_slopes=alibi_slopes,
        batch_invariant=num_splits == 1,
        out=_contiguous_output(q, v) if out is None else out,
        return_lse=return_attn_probs or return_softmax_lse,
    )
    rows: dict[str, Any] = {"used_q": seqused_q, "chunk": attention_chunk}
    table = _either(block_table=block_table, page_table=page_table)
    if table is None:
        if cu_seqlens_k is None:
            raise ValueError("cu_seqlens_k is None, but is needed where there is no block_table")
        starts = (cu_seqlens_q, cu_seqlens_k)
        return _results(_flash.packed(q, k, v, *starts, options, used_k=seqused_k, **rows), out)
    if seqused_k is None:
        if cu_seqlens_k is None:
            raise ValueError("seqused_k is None, but must give the lengths that block_table holds")
        seqused_k = lengths_between("cu_seqlens_k", cu_seqlens_k)
    table = table[: len(seqused_k)]
    return _results(_flash.paged(q, k, v, cu_seqlens_q, seqused_k, table, options, **rows), out)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    fa_version: int = 3,
    ver: int = 3,
    only_qv: bool = False,
    score_mod: Any = None,
    aux_tensors: Any = None,
) -> Any:
    """Attention over a dense or paged cache, after rotating and appending `k` and `v` if given."""
    _require_versions(fa_version=fa_version, ver=ver)
    refuse(
        only_qv=only_qv,
        score_mod=score_mod is not None,
        aux_tensors=aux_tensors is not None,
    )
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(
        descales((q, k_cache, v_cache), (q_descale, k_descale, v_descale)),
        sinks=_either(sinks=sinks, s_aux=s_aux),
        alibi_slopes=alibi_slopes,
        batch_invariant=num_splits == 1,
        return_lse=return_softmax_lse,
    )
    if out is not None:
        require_output("out", out, (*q.shape[:-1], v_cache.shape[-1]))
    result = _kvcache.attend(
        q,
        k_cache,
        v_cache,
        k,
        v,
        _kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        options,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        table=_either(page_table=page_table, block_table=block_table),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        chunk=attention_chunk or 0,
        qv=qv,
    )
    return _results(result, None if out is None else out.copy_(result[0]))


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins results over separate keys, giving an output [B,S,H,D] and an LSE [B,S,H]."""
    require_layout("[splits,B,S,H,D]", out_partial=out_partial)
    require_layout("[splits,B,S,H]", lse_partial=lse_partial)
    shape = out_partial.shape[1:]
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if out_partial.dtype not in FLOATS or dtype not in FLOATS:
        raise ValueError(
            f"out_partial is {out_partial.dtype} and the output {dtype}, but each must be fp16, "
            "bf16 or fp32"
        )
    if out is not None:
        require_output("out", out, shape, [dtype])
    # Rows are merged one by one, so it does not matter that S and H are in each other's place.
    merged = out_partial.new_zeros(shape, dtype=torch.float32)
    lse = lse_partial.new_full(lse_partial.shape[1:], -torch.inf)
    for part in zip(out_partial.float(), lse_partial, strict=True):
        merged, lse = tw.merge_attention(merged, lse, *part)
    # The original's LSE is a view of [B,H,S].
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT.contiguous().mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *more: Any,
    **of_forks: Any,
) -> Tensor:
    """An empty tensor, as each call plans its own work on the device, and no plan can go stale."""
    return torch.empty(0, dtype=torch.int32, device=getattr(cache_seqlens, "device", None))


def compile_flash_attn_varlen_func_from_specs(
    *,
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    v_shape: tuple[int, ...],
    q_dtype: torch.dtype,
    **specs: Any,
) -> None:
    """vLLM's warm-up of FlashAttention-4's compiler. Our kernels are compiled ahead of time."""


def is_fa_version_supported(fa_version: int) -> bool:
    """vLLM asks before it passes an `fa_version`."""
    _require_versions(fa_version=fa_version)
    return True


def fa_version_unsupported_reason(fa_version: int) -> None:
    _require_versions(fa_version=fa_version)


def _require_versions(**versions: int) -> None:
    for name, version in versions.items():
        if version not in (2, 3, 4):
            raise ValueError(f"{name} is {version}, but must be 2, 3 or 4")


def _contiguous_output(q: Tensor, v: Tensor) -> Tensor | None:
    """FlashAttention-3's output is contiguous, whereas our own is laid out like `q`.

    Passing this tensor as `out` saves a copy. None leaves the output to our call, which also
    words the error for an argument of a wrong kind, and chooses the type under autocast.
    """
    if not (isinstance(q, Tensor) and isinstance(v, Tensor)) or q.is_contiguous():
        return None
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        return None
    dtype = torch.bfloat16 if q.dtype in FLOAT8 else q.dtype
    return q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=dtype)


def _either(**synonyms: Tensor | None) -> Tensor | None:
    """The forks have different names for one argument."""
    first, second = synonyms.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(synonyms)} were both given, but are the same argument")
    return second if first is None else first


def _results(result: _flash.Result, given_out: Tensor | None = None) -> Any:
    out = result[0].contiguous() if given_out is None else given_out
    return out if result[1] is None else (out, result[1])
