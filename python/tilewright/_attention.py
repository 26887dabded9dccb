"""The public attention calls. docs/api.md states the rules that they share."""

from typing import Any

from torch import Tensor

from tilewright import _dispatch
from tilewright._calls import ATTENTION, MERGE_ATTENTION, PAGED_ATTENTION, VARLEN_ATTENTION
from tilewright._dispatch import attend

Window = tuple[int, int]
Scale = float | Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact attention over requests of equal length.

    Query i sits at position p = Sk - Sq + i, so the last query lines up with the last key.

    Args:
        q: [B, H, Sq, D].
        k: [B, Hkv, Sk, D]. Query head h reads KV head h // (H // Hkv).
        v: [B, Hkv, Sk, Dv].
        causal: Keeps the keys j <= p.
        mask: Broadcasts to [B, H, Sq, Sk]. True keeps a key; a float is added to its logit.
        scale: Multiplies q.k. By default, D ** -0.5.
        window: (left, right) keeps p - left <= j <= p + right; -1 leaves a side open.
        softcap: A logit x becomes softcap * tanh(x / softcap).
        sinks: [H]. One more logit for each head, in the denominator only.
        alibi_slopes: [H] or [B, H]. Subtracts slope * |p - j| from a logit.
        batch_invariant: Makes a request's bits independent of the rest of its batch.
        out: Receives the output, in place of a new tensor.
        return_lse: Also returns each row's log-sum-exp.
        backend: Restricts the choice of kernel to one back end or one operator, by name.

    Returns:
        The output [B, H, Sq, Dv]; with `return_lse`, it and the fp32 LSE [B, H, Sq].
    """
    inputs = (q, k, v, mask, causal, scale, window, softcap, sinks, alibi_slopes, batch_invariant)
    return attend(ATTENTION, inputs, out, return_lse, backend)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact attention over requests packed end to end, with the options of `attention`.

    Args:
        q: [Tq, H, D]. Rows past the last request give zeros.
        k: [Tk, Hkv, D].
        v: [Tk, Hkv, Dv].
        cu_seqlens_q: [B + 1], int32 or int64. Where each request's queries start, then their end.
        cu_seqlens_k: [B + 1]. The same for keys.

    Returns:
        The output [Tq, H, Dv]; with `return_lse`, it and the fp32 LSE [H, Tq].
    """
    data = (q, k, v, cu_seqlens_q, cu_seqlens_k)
    inputs = data + (causal, scale, window, softcap, sinks, alibi_slopes, batch_invariant)
    return attend(VARLEN_ATTENTION, inputs, out, return_lse, backend)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    causal: bool = True,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    out_scale: Scale | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact attention for any mix of prefill and decode, with the options of `attention`.

    Args:
        q: [Tq, H, D]. Rows past the last request give zeros.
        k_cache: [pages, page_size, Hkv, D], which already holds the queries' own keys.
        v_cache: [pages, page_size, Hkv, Dv].
        cu_seqlens_q: [B + 1], int32 or int64. Where each request's queries start, then their end.
        kv_lens: [B]. Each request's number of keys.
        block_table: [B, max_pages]. Each request's pages, in order.
        q_scale, k_scale, v_scale, out_scale: Stored value x scale = true value. Each is a float,
            or an fp32 tensor of one value or one for each KV head.

    Returns:
        The output [Tq, H, Dv]; with `return_lse`, it and the fp32 LSE [H, Tq].
    """
    tensors = (q, k_cache, v_cache, cu_seqlens_q, kv_lens, block_table)
    data = tensors + (q_scale, k_scale, v_scale, out_scale)
    inputs = data + (causal, scale, window, softcap, sinks, alibi_slopes, batch_invariant)
    return attend(PAGED_ATTENTION, inputs, out, return_lse, backend)


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    backend: str | None = None,
) -> None:
    """Stores new keys and values, divided by their scales and rounded to the caches' type.

    Args:
        k: [T, Hkv, D].
        v: [T, Hkv, Dv].
        k_cache: [pages, page_size, Hkv, D].
        v_cache: [pages, page_size, Hkv, Dv].
        slots: [T]. Each token's page * page_size + offset. A negative slot is skipped.
    """
    _dispatch.write_kv_cache((k, v, k_cache, v_cache, slots, k_scale, v_scale), backend)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Joins two results for the same queries over disjoint keys, in the dense or packed layout.

    Returns:
        The output and LSE that one call over both sets of keys would have given.
    """
    return _dispatch.make_pair(MERGE_ATTENTION, (out_a, lse_a, out_b, lse_b), backend)
