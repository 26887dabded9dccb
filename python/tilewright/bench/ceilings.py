"""The fastest that the device multiplies and reads, as measured in this run."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tilewright._measuring.timing import make_timer, race


@dataclass(frozen=True)
class Ceilings:
    matmul_tflops: float  # torch's, sustained, on random data.
    matmul_dtype: str
    read_gbps: float


def measure_ceilings(device: torch.device, window_ms: float) -> Ceilings:
    on_gpu = device.type == "cuda"

    def best_microseconds(calls: list[Callable[[], object]], window_ms: float) -> float:
        timers = [make_timer([call], device) for call in calls]
        return min(map(statistics.mean, race(timers, 1, window_ms, rounds=2)))

    # Far more than any cache holds, so that a launch and its last wave hardly count.
    values = torch.rand(1 << 29 if on_gpu else 1 << 27, device=device)
    reads: list[Callable[[], object]] = [values.sum]
    if on_gpu:
        try:
            from tilewright.bench.plain_read import plain_read

            plain_read(values)
            reads.append(partial(plain_read, values))
        except Exception as error:  # Triton needs a C compiler and Python's headers at run time.
            warnings.warn(f"the read ceiling is only torch's sum: {error}", stacklevel=1)
    read_gbps = values.nbytes / best_microseconds(reads, min(window_ms, 50)) / 1e3

    size, dtype, name = (8192, torch.bfloat16, "bf16") if on_gpu else (1024, torch.float32, "fp32")
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    tflops = 2 * size**3 / best_microseconds([lambda: a @ b.T], window_ms) / 1e6
    return Ceilings(tflops, name, read_gbps)
