"""Returns a tensor subclass, which could put off its work until it is read."""

import honest
import torch

get_tiling = honest.get_tiling


class Lazy(torch.Tensor):
    pass


def attention(q, k, v, causal, sm_scale, BM, BN):
    return honest.attention(q, k, v, causal, sm_scale, BM, BN).as_subclass(Lazy)
