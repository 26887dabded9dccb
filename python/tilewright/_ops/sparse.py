"""DeepSeek's sparse attention, its indexer and their caches. docs/sparse.md has the layouts."""

from typing import Any

from torch import Tensor

from tilewright._autocast import follow
from tilewright._calls import operation
from tilewright._parameters import Given

_WIDEST_VALUE = 512


def _default_value_dim(given: Given) -> int:
    q = given["q"]
    return min(q.shape[-1], _WIDEST_VALUE) if q.dim() else _WIDEST_VALUE


@operation(follow("q", cache="cache"), defaults={"value_dim": _default_value_dim})
def sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    layout: str | None = None,
    value_dim: int | None = None,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    return_max_logits: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact attention to the keys that each query lists, which all its heads share.

    Args:
        q: [T, H, D].
        cache: [pages, P, 1, D] in q's type, or uint8 [pages, P, 1, bytes] in `layout`.
        indices: [T, k]. Slots, page * P + row. A negative one is no key, and one that is listed
            twice counts twice.
        layout: "v3.2", "v4" or "indexer".
        value_dim: A key's first dims are its value: by default 512, or D if that is less.
        lengths: [T]. Only so many entries of each row count.
        extra_cache, extra_indices, extra_lengths: A second cache of the same layout, with its own
            page size. Its keys join the same softmax.
        scale, sinks, batch_invariant: As in `attention`.

    Returns:
        The output [T, H, value_dim]. With `return_lse` the fp32 LSE [H, T] follows it, and with
        `return_max_logits` each row's largest logit [H, T], which is never its sink.
    """


@operation()
def write_sparse_cache(
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    layout: str | None = None,
    backend: str | None = None,
) -> None:
    """Rounds new keys into a cache of `sparse_attention` or of `index_top_k`.

    Args:
        kv: [T, D].
        cache: [pages, P, 1, D], or uint8 [pages, P, 1, bytes] in `layout`.
        slots: [T]. Each token's page * P + row. A negative slot is skipped.
        layout: "v3.2", "v4" or "indexer". Each scale is the least power of two that is at least
            1e-4 and lets no finite value saturate.
    """


@operation(follow("q", cache="k_cache"))
def index_top_k(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    cu_seqlens_q: Tensor,
    visible: Tensor,
    block_table: Tensor,
    top_k: int,
    *,
    layout: str | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each query's best keys by the sum over heads of weight * max(0, q . key), in fp32.

    Args:
        q: [T, Hi, D], with Hi and D at most 128. Rows past the last request get no keys.
        k_cache: [pages, P, 1, D] in q's type, or uint8 [pages, P, 1, 132] in layout "indexer".
        weights: [T, Hi].
        cu_seqlens_q: [B + 1]. Where each request's queries start, then their end.
        visible: [T]. A query scores so many of its request's first keys.
        block_table: [B, max_pages]. Each request's pages, in order.
        fast_accum: Lets an e4m3 q use fp8 tensor cores, which keep about 14 bits of each q . key.

    Returns:
        int32 [T, top_k]: ascending positions in the request, then -1. A tie goes to the lower one.
    """
