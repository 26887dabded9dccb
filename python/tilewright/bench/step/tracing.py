"""Records a step's kernels, and which of the library's calls launched each.

Kernels' names say nothing here. A second graph of the same pass has a marker kernel on both sides
of every call, so whatever runs between two markers is that call's.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import DeviceType

from tilewright._calls import OPERATIONS
from tilewright.bench.step.forward import Forward, capture
from tilewright.bench.step.shares import Kernel, Share, shares

_MARKER = "spin_kernel"
_PART_OF_WEIGHT = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up"),
    "o_proj": "o",
    "down_proj": "down",
    "gate": "router",
    "lm_head": "head",
}
_PART_OF_OPERATION = {
    **dict.fromkeys(("append_attention", "paged_attention", "varlen_attention"), "attention"),
    **dict.fromkeys(("attention", "merge_attention", "rope", "write_kv_cache"), "attention"),
    **dict.fromkeys(("routed_moe", "moe", "grouped_gemm"), "experts"),
    "route": "router",
}


def _mark() -> None:
    torch.cuda._sleep(1)


def _kernels_of(work: Callable[[], None]) -> list[Kernel]:
    """Copies and memsets count as kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    return [
        Kernel(event.name(), event.start_ns(), event.end_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA
    ]


@contextmanager
def _marking_calls(model: Any) -> Iterator[list[str]]:
    """Marks each call's start and end, however it was imported, and lists the calls' parts."""
    operations = {function.__code__: each.name for function, each in OPERATIONS.items()}
    part_at = {
        weight.data_ptr(): _PART_OF_WEIGHT.get(name.split(".")[-2], "other")
        for name, weight in model.named_parameters(remove_duplicate=False)
        if "embed_tokens" not in name  # The head may share its memory.
    }
    parts: list[str] = []

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event not in ("call", "return") or (name := operations.get(frame.f_code)) is None:
            return
        _mark()
        if event == "call" and name == "gemm":
            parts.append(part_at.get(frame.f_locals["b"].data_ptr(), "other"))
        elif event == "call":
            parts.append(_PART_OF_OPERATION.get(name, "other"))

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield parts
    finally:
        sys.setprofile(previous)


def trace(forward: Forward, replays: int) -> list[Share]:
    """Each part's share of a captured forward pass."""
    parts: list[str] = []

    def marked_call() -> Tensor:
        _mark()
        with _marking_calls(forward.model) as called:
            logits = forward.call()
        _mark()
        parts[:] = called
        return logits

    def work() -> None:
        for _ in range(2):  # The profiler may miss the first kernels.
            forward.rewind()
            marked_replay()
        for _ in range(replays):
            forward.rewind()
            _mark()
            forward.step()
            _mark()

    forward.rewind()
    marked_replay = capture(marked_call, forward.device)
    return shares(_kernels_of(work), _MARKER, parts, replays)
