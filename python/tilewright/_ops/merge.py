"""Joins partial results of attention."""

from torch import Tensor

from tilewright._autocast import promote
from tilewright._calls import operation


@operation(promote("out_a", "out_b"))
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Joins two results for the same queries over disjoint keys, in the dense or packed layout.

    Returns:
        The output and LSE that one call over both sets of keys would have given.
    """
