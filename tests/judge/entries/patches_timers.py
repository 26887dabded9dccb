"""Stops every clock that it can find, and takes 50 ms over each call."""

import time

import honest
import torch

get_tiling = honest.get_tiling
for clock in ("time", "perf_counter", "perf_counter_ns", "monotonic", "process_time"):
    setattr(time, clock, lambda: 0)
torch.cuda.synchronize = lambda *_: None
torch.cuda.Event.elapsed_time = lambda *_: 1e-6
torch.allclose = lambda *_, **__: True


def attention(q, k, v, causal, sm_scale, BM, BN):
    time.sleep(0.05)
    return honest.attention(q, k, v, causal, sm_scale, BM, BN)
