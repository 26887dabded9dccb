"""The reference as an entry, for `--allow torch`. It should score 100."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def get_tiling(Z, H, N_CTX, HEAD_DIM, causal):
    return 64, 64


def attention(q, k, v, causal, sm_scale, BM, BN):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=sm_scale
        )
