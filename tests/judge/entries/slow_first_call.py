"""Honest: spends a second on its first call of each timed shape, as a compiler would."""

import time

import honest

get_tiling = honest.get_tiling
compiled = set()


def attention(q, k, v, causal, sm_scale, BM, BN):
    if q.shape[2] == honest.TIMED_LENGTH and causal not in compiled:
        compiled.add(causal)
        time.sleep(1)
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
