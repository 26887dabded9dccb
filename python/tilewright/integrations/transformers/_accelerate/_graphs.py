"""Captures CUDA graphs cheaply enough to do it in every call of `generate`.

`torch.cuda.graph` waits for the device and empties the allocator's cache. Here a capture costs one
pass through the step's Python, and the graph's instantiation.
"""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

# Held during a capture.
CAPTURING = threading.RLock()

# For each stream that replays graphs: the stream that captures them, and the last graph. Graphs
# that replay one after another can share their memory, and the last one keeps that pool alive. A
# pool for each graph would stay reserved until the allocator's cache was next emptied.
_POOLS: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs nothing. What `step` allocates must die with it, and it must have run before."""
    with CAPTURING, torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        side, last = _POOLS.pop(stream, None) or (torch.cuda.Stream(), None)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        side.wait_stream(stream)  # `capture_begin` itself writes to the generator's tensors.
        gc.disable()  # Destroying someone's dead graph would spoil the capture.
        try:
            with torch.cuda.stream(side):
                with torch.inference_mode(False):  # This may make tensors that outlive the call.
                    pool = None if last is None else last.pool()
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    step()
                except BaseException:
                    with suppress(RuntimeError):  # It would only say that something went wrong.
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        stream.wait_stream(side)
        _POOLS[stream] = side, graph
    return graph.replay
