"""vLLM's kernel functions, with its names and argument order. vLLM is not imported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewright as tw
from tilewright._parameters import FLOAT8
from tilewright.integrations import _flash
from tilewright.integrations._arguments import (
    FLOATS,
    UnsupportedError,
    descales,
    flash_options,
    refuse,
    require_layout,
    require_one_per_request,
    require_output,
)
from tilewright.integrations._fused_experts import fused_experts
from tilewright.integrations._indices import request_of_rows, require_indices, within

__all__ = ["fused_experts", "merge_attn_states", "reshape_and_cache_flash", "unified_attention"]

_PLAIN_CACHES = {"auto": FLOATS, "float16": (torch.float16,), "bfloat16": (torch.bfloat16,)}
_FLOAT8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_NOT_QUANTISED, _FLOAT8_PER_TENSOR = 0, 1  # Of vLLM's KVQuantMode.


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool | Tensor,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: Tensor | None = None,
    softmax_segm_max: Tensor | None = None,
    softmax_segm_expsum: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    rswa_prefix_lens: Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = 0,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
    window_aware_segments: bool = True,
) -> None:
    """Paged attention into `out`. Arguments that tune Triton's kernel have no effect here."""
    by_request = isinstance(causal, Tensor)
    refuse(
        mm_prefix_range=mm_prefix_range is not None,
        rswa_prefix_lens=rswa_prefix_lens is not None,
        use_alibi_sqrt=use_alibi_sqrt,
        kv_quant_mode=kv_quant_mode not in (_NOT_QUANTISED, _FLOAT8_PER_TENSOR),
        k_scale_cache=k_scale_cache is not None,
        v_scale_cache=v_scale_cache is not None,
        chunk_lookback=chunk_lookback > 0 or (chunk_lookback == 0 and (by_request or not causal)),
    )
    if alibi_slopes is not None and (sinks is not None or by_request or not causal):
        # vLLM adds slope * (j - keys before the first query), and we add -slope * abs(p - j). Up
        # to the diagonal they differ by a constant in each row, which only a sink would notice.
        raise UnsupportedError("alibi_slopes needs causal=True and no sinks")
    if kv_quant_mode == _FLOAT8_PER_TENSOR and k.dtype not in FLOAT8:
        raise ValueError(f"k is {k.dtype}, but must be fp8, as kv_quant_mode is FP8_PER_TENSOR")
    require_indices(seqused_k=seqused_k)
    # vLLM reads only the left side, and applies it to both. With no lookback, it sizes the chunks.
    reach = window_size[0]
    chunk = reach + 1 if chunk_lookback == 0 and reach >= 0 else 0
    if qq_bias is not None and chunk:
        raise UnsupportedError("qq_bias does not go with chunks: leave chunk_lookback at -1")
    scales = descales((q, k, v), (q_descale, k_descale, v_descale))
    table = block_table[: len(seqused_k)]

    def attend(ordered: bool, lengths: Tensor, into: Tensor) -> Tensor:
        options = flash_options(softmax_scale, ordered, (reach, reach), softcap) | scales
        options.update(alibi_slopes=alibi_slopes, sinks=sinks, out_scale=output_scale, out=into)
        if qq_bias is not None:
            options["tree_mask"] = _tree_mask(qq_bias, q, cu_seqlens_q, 0 if ordered else reach)
        data = (q, k, v, cu_seqlens_q, lengths, table)
        return _flash.paged(*data, options, chunk=chunk)[0]

    # Our kernels answer fp8 queries in bf16, whereas vLLM does so in the model's type.
    dtype = torch.bfloat16 if q.dtype in FLOAT8 and out.dtype == torch.float16 else out.dtype
    if isinstance(causal, Tensor):  # A request has keys in one call, and gives zeros in the other.
        require_one_per_request(len(seqused_k), causal=causal)
        first, second = (
            attend(flag, seqused_k * (causal.bool() == flag), torch.empty_like(out, dtype=dtype))
            for flag in (True, False)
        )
        out.copy_(first.float() + second.float())
    elif dtype != out.dtype:
        out.copy_(attend(causal, seqused_k, torch.empty_like(out, dtype=dtype)))
    else:
        attend(causal, seqused_k, out)


def _tree_mask(qq_bias: Tensor, q: Tensor, cu_seqlens_q: Tensor, right: int) -> Tensor:
    """Every request shares `qq_bias`, which vLLM adds to the keys that its own rule leaves.

    A tree mask replaces that rule, so it must also hide what lies over `right` keys ahead.
    """
    require_layout("[queries,keys]", qq_bias=qq_bias)
    require_indices(cu_seqlens_q=cu_seqlens_q)
    require_layout("[B+1]", cu_seqlens_q=cu_seqlens_q)
    side, columns = qq_bias.shape
    if qq_bias.dtype not in (*FLOATS, torch.float64) or qq_bias.device != q.device or not side:
        raise ValueError(
            f"qq_bias is {qq_bias.dtype} {[side, columns]} on {qq_bias.device}, but must have a "
            f"float type and a row for each of a request's queries, and be on {q.device}"
        )
    if q.is_cpu:  # Only for the wording: our kernels find such a request too.
        within("cu_seqlens_q.diff()", cu_seqlens_q.diff(), 0, side, "the rows of qq_bias")
    bias = qq_bias if columns == side else pad(qq_bias, (0, side - columns))
    if right >= 0:
        bias = bias.where(torch.ones_like(bias, dtype=torch.bool).tril(right), -torch.inf)
    first_rows = cu_seqlens_q[request_of_rows(cu_seqlens_q, len(q))]
    return bias[(torch.arange(len(q), device=q.device) - first_rows).clamp(0, side - 1)]


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Stores one token for each slot. Further rows of `key` and `value` are a graph's padding."""
    float8 = _FLOAT8_CACHES.get(kv_cache_dtype)
    if float8 is None and kv_cache_dtype not in _PLAIN_CACHES:
        known = ", ".join((*_PLAIN_CACHES, *_FLOAT8_CACHES))
        raise UnsupportedError(f"kv_cache_dtype is {kv_cache_dtype!r}, but must be one of {known}")
    stored = _PLAIN_CACHES[kv_cache_dtype] if float8 is None else (float8, torch.uint8)
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if cache.dtype not in stored:
            raise ValueError(
                f"{name} is {cache.dtype}, but must be {' or '.join(map(str, stored))}, as "
                f"kv_cache_dtype is {kv_cache_dtype!r}"
            )
    scales: dict[str, Any] = {}
    if float8 is not None:
        key_cache, value_cache = key_cache.view(float8), value_cache.view(float8)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
    tokens = len(slot_mapping)
    tw.write_kv_cache(key[:tokens], value[:tokens], key_cache, value_cache, slot_mapping, **scales)


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Joins two results into `output`. Tokens past those with context take the suffix's alone."""
    require_layout("[tokens,H,D]", prefix_output=prefix_output, suffix_output=suffix_output)
    require_layout("[H,tokens]", prefix_lse=prefix_lse, suffix_lse=suffix_lse)
    require_output("output", output, suffix_output.shape, FLOATS + FLOAT8)
    if output_lse is not None:
        require_output("output_lse", output_lse, suffix_lse.shape)
    if (output.dtype in FLOAT8) != (output_scale is not None):
        raise ValueError(f"output is {output.dtype}, but output_scale is for fp8, which needs it")
    if output_scale is not None and output_scale.numel() != 1:
        raise ValueError(
            f"output_scale has shape {list(output_scale.shape)}, but must be one value"
        )
    count = prefill_tokens_with_context
    if count is not None and count < 0:
        raise ValueError(f"prefill_tokens_with_context is {count}, but must not be negative")

    out, lse = tw.merge_attention(
        *_leading_tokens(prefix_output, prefix_lse, count),
        *_leading_tokens(suffix_output, suffix_lse, count),
    )
    if count is not None:
        out = torch.cat((out, suffix_output[count:]))
        lse = torch.cat((lse, suffix_lse[:, count:]), dim=1)
    if output_scale is not None:
        # Only finite values saturate.
        limit, finite = torch.finfo(output.dtype).max, out.isfinite() & (output_scale != 0)
        out = (out.float() / output_scale).clamp(-limit, limit).where(finite, torch.nan)
    output.copy_(out)
    if output_lse is not None:
        output_lse.copy_(lse)


def _leading_tokens(out: Tensor, lse: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """flash-attn 2 marks a row with no keys by +inf, and everyone else by -inf."""
    lse = lse[:, :count]
    return out[:count], lse.masked_fill(lse.isposinf(), -torch.inf)
