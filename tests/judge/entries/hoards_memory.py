"""Takes 1 GiB of host memory and waits."""

import signal

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    hoard = b"x" * 2**30
    while hoard:
        signal.pause()
