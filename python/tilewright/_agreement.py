"""Makes the ranks of a group agree on a call before any of them sends its data.

A collective takes whatever bytes arrive, and a rank that raises alone leaves the others waiting.
So each rank first sends a description of fixed size, and all of them judge the same descriptions.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_DESCRIPTION_BYTES = 1024


def agree(
    call: str,
    describe: Callable[[], tuple[dict[str, Any], Any]],
    first: Any,
    group: dist.ProcessGroup | None,
) -> list[Any]:
    """Raises on every rank if `describe` raises on one, or if they differ in what they must share.

    Args:
        describe: Checks this rank's arguments. Returns what all ranks must share, by name, and
            what is this rank's own.
        first: The call's first argument, which says which GPU is this rank's.

    Returns:
        What is each rank's own, in rank order.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} called {call}, but is not in group")
    try:
        shared, own = describe()
    except Exception:
        with torch._C._DisableFuncTorch():  # The fault may be that such a transform is active.
            _exchange(None, first, group)
        raise
    shared = {"the call": call} | {name: str(value) for name, value in shared.items()}
    descriptions = _exchange([shared, own], first, group)
    if None in descriptions:
        failed = descriptions.index(None)
        raise ValueError(f"rank {failed} was given a wrong argument, and has raised the cause")
    for other, (theirs, _) in enumerate(descriptions):
        for name, value in shared.items():
            if theirs[name] != value:
                raise ValueError(
                    f"{name} is {theirs[name]} on rank {other}, but must be this rank's {value}"
                )
    return [own for _, own in descriptions]


def checksum(tensor: Tensor) -> int:
    """Depends on each bit and on its place, and not on the order in which a device adds."""
    halves = tensor.detach().flatten().contiguous().view(torch.int16)
    return int((halves * torch.arange(1, len(halves) + 1, device=tensor.device)).sum())


def _exchange(description: Any, first: Any, group: dist.ProcessGroup | None) -> list[Any]:
    # The back end decides, because ranks that disagree about the device must still meet.
    device = "cpu" if "cpu" in dist.get_backend_config(group) else "cuda"
    place = first.device if isinstance(first, Tensor) and first.device.type == device else device
    text = bytearray(json.dumps(description).ljust(_DESCRIPTION_BYTES), "ascii")
    sent = torch.frombuffer(text, dtype=torch.uint8).to(place)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group=group)
    return [json.loads(bytes(row)) for row in torch.stack(received).tolist()]
