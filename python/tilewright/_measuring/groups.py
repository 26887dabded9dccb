"""Uneven groups for a grouped GEMM, as a router makes them."""

from functools import cache

import torch


@cache
def group_sizes(groups: int, rows: int) -> list[int]:
    """Rows drawn at random, into groups whose popularity is log-normal. Always the same ones."""
    generator = torch.Generator().manual_seed(0)
    popularity = (0.5 * torch.randn(groups, generator=generator)).exp()
    drawn = torch.multinomial(popularity, rows, replacement=True, generator=generator)
    return drawn.bincount(minlength=groups).tolist()
