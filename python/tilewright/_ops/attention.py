"""Dense, packed and paged attention."""

from typing import Any, TypedDict

from torch import Tensor
from typing_extensions import Unpack

from tilewright._autocast import follow, lower
from tilewright._calls import operation
from tilewright._parameters import Scale

_SCALES = ("q_scale", "k_scale", "v_scale")


class Options(TypedDict, total=False):
    """The keywords of all three calls, which `attention` explains."""

    scale: float | None
    window: tuple[int, int] | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool
    out: Tensor | None
    return_lse: bool
    backend: str | None


@operation(lower("q", "k", "v"), added=_SCALES)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    **options: Unpack[Options],
) -> Any:
    """Exact attention over requests of equal length.

    Query i sits at position p = Sk - Sq + i, so the last query lines up with the last key.

    Args:
        q: [B, H, Sq, D]. If q, k and v are e4m3, the output is bf16.
        k: [B, Hkv, Sk, D]. Query head h reads KV head h // (H // Hkv).
        v: [B, Hkv, Sk, Dv].
        causal: Keeps the keys j <= p.
        mask: Broadcasts to [B, H, Sq, Sk]. True keeps a key; a float is added to its logit.
        q_scale, k_scale, v_scale: Stored value x scale = true value. Each is a float, or an fp32
            tensor of one value or one for each KV head.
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


@operation(lower("q", "k", "v"), added=_SCALES)
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    **options: Unpack[Options],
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


@operation(follow("q", cache="k_cache"), added=("tree_mask",))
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
    tree_mask: Tensor | None = None,
    **options: Unpack[Options],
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
        tree_mask: [Tq, W], with W at least the longest q_len. In place of the causal rule, row t
            says which of its request's last q_len keys query t sees. True keeps a key; a float is
            added to its logit. Columns from q_len on are ignored.

    Returns:
        The output [Tq, H, Dv]; with `return_lse`, it and the fp32 LSE [H, Tq].
    """
