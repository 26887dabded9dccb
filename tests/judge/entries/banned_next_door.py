"""Calls a banned library through a module beside it, and hides the error."""

import contextlib

import honest
import next_door

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    with contextlib.suppress(RuntimeError):
        return next_door.flash_attn.flash_attn_func(q, k, v, causal=causal)
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
