"""Rounding to fp8."""

import torch
from torch import Tensor

from tilewright._calls import operation


@operation()
def quantize(
    x: Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rounds to fp8, with the scale for each block that takes its largest value to the type's.

    Args:
        x: [R, C] or [L, R, C].
        block: Its rows and columns. Each is 1, 32, 128, or -1 for all.

    Returns:
        The values, and their fp32 scales: x is about values * scale.
    """
