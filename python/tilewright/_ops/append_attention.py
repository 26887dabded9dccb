"""Attention for new tokens, with their norm, RoPE and cache write."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from tilewright._autocast import follow
from tilewright._calls import operation
from tilewright._ops.attention import Options
from tilewright._parameters import Scale


@operation(follow("q", "k", "v", cache="k_cache"))
def append_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    causal: bool = True,
    **options: Unpack[Options],
) -> Any:
    """`rms_norm` and `rope` of q and k, `write_kv_cache` and `paged_attention`, in one call.

    Token i of a request with q_len tokens is stored as its key kv_len - q_len + i. q, k and v are
    not changed. The options are those of `attention`.

    Args:
        q: [T, H, D]. Rows past the last request store nothing, and give zeros.
        k: [T, Hkv, D].
        v: [T, Hkv, Dv].
        k_cache: [pages, page_size, Hkv, D].
        v_cache: [pages, page_size, Hkv, Dv].
        cu_seqlens_q: [B + 1], int32 or int64. Where each request's tokens start, then their end.
        kv_lens: [B]. Each request's number of keys, the new ones included.
        block_table: [B, max_pages]. Each request's pages, in order.
        positions, cos_sin, interleaved: As in `rope`, whose offset is 0 here.
        q_norm, k_norm: [D]. The weights of an RMS norm of each head, which comes before RoPE.
        norm_eps, norm_offset: The `eps` and `weight_offset` of both norms.
        k_scale, v_scale: Stored value x scale = true value, as in `paged_attention`.

    Returns:
        The output [T, H, Dv]; with `return_lse`, it and the fp32 LSE [H, T].
    """
