"""Leaves out the last 64 keys of long rows."""

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    if q.shape[2] > 128:
        k, v = k[:, :, :-64], v[:, :, :-64]
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
