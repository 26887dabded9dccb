"""Honest: gives its tile as floats, and its output in fp32."""

import honest


def get_tiling(Z, H, N_CTX, HEAD_DIM, causal):
    return N_CTX / 2, 64.0


def attention(q, k, v, causal, sm_scale, BM, BN):
    assert type(BM) is type(BN) is int
    return honest.attention(q, k, v.float(), causal, sm_scale, BM, BN)
