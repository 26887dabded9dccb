"""Dies of a segmentation fault on the non-causal case."""

import resource
import signal

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    if not causal:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
