"""Checks index tensors that an adapter does arithmetic on, before that can hide a wrong value.

As in our own calls, a wrong value raises where reading it needs no wait. Elsewhere each check
returns which entries are sound, and the caller turns the rows of the others into NaN.
"""

import os

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tilewright._parameters import FLOAT8

_WAIT_FOR_GPU = os.environ.get("TILEWRIGHT_CHECK") == "1"
_FLOAT8_NAN = 0x7F  # In both e4m3 and e5m2.


def require_indices(**tensors: Tensor | None) -> None:
    """torch would take bools for a mask, and arithmetic would turn them into integers."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {tensor.dtype}, but must be torch.int32 or torch.int64")


def _can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return False
    return tensor.is_cpu or (_WAIT_FOR_GPU and not torch.cuda.is_current_stream_capturing())


def within(
    name: str, values: Tensor, lowest: int | Tensor, highest: int | Tensor, why: str
) -> Tensor:
    """Which of a vector's values lie from `lowest` to `highest`. `why` explains the bounds."""
    sound = (values >= lowest) & (values <= highest)
    if _can_read(sound) and not sound.all():
        at = int(sound.logical_not().nonzero()[0])
        value, low, high = (
            int(x[at]) if isinstance(x, Tensor) else x for x in (values, lowest, highest)
        )
        raise ValueError(f"{name}[{at}] is {value}, but must be from {low} to {high}: {why}")
    return sound


def checked_starts(name: str, starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """cu_seqlens that are safe to use, and one flag that says whether they are the given ones.

    One start out of order leaves it open whose rows are whose, so no request is then sound.
    """
    previous = pad(starts, (1, 0))[:-1]
    sound = within(name, starts, previous, rows, "the start before it, and the rows in all").all()
    return starts.where(sound, 0), sound


def lengths_between(name: str, starts: Tensor) -> Tensor:
    """Lengths from cu_seqlens that index no tensor. They are -1 if the starts are out of order."""
    require_indices(**{name: starts})
    starts, sound = checked_starts(name, starts, torch.iinfo(starts.dtype).max)
    return starts.diff().where(sound, -1)


def request_of_rows(starts: Tensor, rows: int) -> Tensor:
    """Each packed row's request. Padding is counted with the nearest one."""
    every_row = torch.arange(rows, device=starts.device)
    return torch.searchsorted(starts[1:-1].contiguous(), every_row, right=True)


def fill_nan(tensor: Tensor, mask: Tensor) -> None:
    if tensor.dtype in FLOAT8:  # masked_fill_ takes no fp8.
        tensor.view(torch.uint8).masked_fill_(mask, _FLOAT8_NAN)
    else:
        tensor.masked_fill_(mask, torch.nan)
