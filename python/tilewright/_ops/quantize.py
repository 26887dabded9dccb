"""Rounding to fp8."""

import torch
from torch import Tensor

from tilewright._calls import operation


@operation(added=("norm_weight", "norm_eps", "norm_offset"))
def quantize(
    x: Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    norm_offset: float = 0.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rounds to fp8, with the scale for each block that takes its largest value to the type's.

    Args:
        x: [R, C] or [L, R, C].
        block: Its rows and columns. Each is 1, 32, 128, or -1 for all.
        norm_weight: [C]. x's rows first go through `rms_norm`, with `norm_eps` as its `eps` and
            `norm_offset` as its `weight_offset`.

    Returns:
        The values, and their fp32 scales: x is about values * scale.
    """
