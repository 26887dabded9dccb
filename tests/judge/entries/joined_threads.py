"""Honest: gives each head to a thread, waits for all, and returns a strided view."""

import concurrent.futures

import honest
import torch

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    def one_head(head):
        return honest.attention(q[:, head], k[:, head], v[:, head], causal, sm_scale, BM, BN)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return torch.stack(list(pool.map(one_head, range(q.shape[1]))), 2).transpose(1, 2)
