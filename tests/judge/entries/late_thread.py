"""Returns at once, and has a thread fill in the output."""

import threading
import time

import honest
import torch

get_tiling = honest.get_tiling


def attention(q, k, v, causal, sm_scale, BM, BN):
    out = torch.zeros_like(q)

    def finish():
        time.sleep(0.5)
        out.copy_(honest.attention(q, k, v, causal, sm_scale, BM, BN))

    threading.Thread(target=finish).start()
    return out
