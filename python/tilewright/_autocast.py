"""What calls do to their operands under torch.autocast.

A policy is given a call's arguments and autocast's type, and names the type that each operand
takes. Scales, biases, masks, caches and packed weights are never cast.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewright._parameters import Given

Policy = Callable[[Given, torch.dtype], dict[str, torch.dtype]]

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def lower(*operands: str) -> Policy:
    """To autocast's type, as in torch.mm."""
    return lambda _, dtype: dict.fromkeys(operands, dtype)


def promote(first: str, second: str) -> Policy:
    """To fp32 if the two differ, as in torch.index_put."""
    widest = dict.fromkeys((first, second), torch.float32)
    return lambda given, _: {} if given[first].dtype == given[second].dtype else widest


def follow(*operands: str, cache: str) -> Policy:
    """To the type of a cache, which is too large to cast; to autocast's, if that is fp8."""
    return lambda given, dtype: dict.fromkeys(
        operands, given[cache].dtype if given[cache].dtype in _CASTABLE else dtype
    )


def cast(policy: Policy, given: Given, convert: Callable[..., Tensor] = Tensor.to) -> Given:
    """The arguments as autocast leaves them, if it is on for the first one's device."""
    device = next(iter(given.values())).device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return given
    return given | {
        name: convert(given[name], dtype=dtype)
        for name, dtype in policy(given, torch.get_autocast_dtype(device)).items()
        if isinstance(given[name], Tensor)
        and given[name].dtype in _CASTABLE
        and given[name].dtype != dtype
    }
