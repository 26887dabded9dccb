"""Takes 1 GiB of host memory and waits."""

import time

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    hoard = b"x" * 2**30
    time.sleep(30)
    return hoard
