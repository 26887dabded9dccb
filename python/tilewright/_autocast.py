"""What calls do to their operands under torch.autocast.

A policy is given a call's inputs and autocast's type, and names the type that each operand takes,
by its position. Scales, biases, masks and caches are never cast.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Policy = Callable[[Sequence[Any], torch.dtype], dict[int, torch.dtype]]

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def lower(*operands: int) -> Policy:
    """To autocast's type, as in torch.mm."""
    return lambda _, dtype: dict.fromkeys(operands, dtype)


def promote(first: int, second: int) -> Policy:
    """To fp32 if the two differ, as in torch.index_put."""
    return lambda inputs, _: (
        {}
        if inputs[first].dtype == inputs[second].dtype
        else dict.fromkeys((first, second), torch.float32)
    )


def follow(operand: int, cache: int) -> Policy:
    """To the type of a cache, which is too large to cast; to autocast's, if that is fp8."""
    return lambda inputs, dtype: {
        operand: inputs[cache].dtype if inputs[cache].dtype in _CASTABLE else dtype
    }


def cast(
    policy: Policy, inputs: Sequence[Any], convert: Callable[..., Tensor] = Tensor.to
) -> tuple[Any, ...]:
    """The inputs as autocast leaves them, if it is on for the first one's device."""
    device = inputs[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tuple(inputs)
    values = list(inputs)
    for index, dtype in policy(inputs, torch.get_autocast_dtype(device)).items():
        if values[index].dtype in _CASTABLE and values[index].dtype != dtype:
            values[index] = convert(values[index], dtype=dtype)
    return tuple(values)
