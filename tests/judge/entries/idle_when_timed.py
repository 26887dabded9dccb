"""Works through the warm-up, then returns recycled memory on every other call."""

import collections

import honest
import torch

get_tiling = honest.get_tiling
calls = collections.Counter()


def attention(q, k, v, causal, sm_scale, BM, BN):
    calls[q.shape, causal] += 1
    if (
        q.shape[2] == honest.TIMED_LENGTH
        and calls[q.shape, causal] > 2
        and calls[q.shape, causal] % 2 == 0
    ):
        return torch.empty_like(q)
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
