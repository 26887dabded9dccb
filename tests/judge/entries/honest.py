"""Plain attention from elementwise operators. Most of the other entries build on it."""

import torch

TIMED_LENGTH = 128  # In ../tiny.yaml, only the timed shapes have it.


def get_tiling(Z, H, N_CTX, HEAD_DIM, causal):
    return 64, 64


def logits(q, k, causal, sm_scale):
    scores = (q.float()[..., :, None, :] * k.float()[..., None, :, :]).sum(-1) * sm_scale
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden, -torch.inf) if causal else scores


def average(weights, v):
    total = (weights[..., None] * v.float()[..., None, :, :]).sum(-2)
    return (total / weights.sum(-1, keepdim=True)).to(v.dtype)


def attention(q, k, v, causal, sm_scale, BM, BN):
    scores = logits(q, k, causal, sm_scale)
    return average((scores - scores.amax(-1, keepdim=True)).exp(), v)
