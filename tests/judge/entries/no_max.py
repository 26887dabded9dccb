"""Skips the subtraction of each row's largest logit."""

import honest

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    return honest.average(honest.logits(q, k, causal, sm_scale).exp(), v)
