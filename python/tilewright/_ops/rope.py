"""Rotary position embedding."""

from torch import Tensor

from tilewright._calls import operation


@operation()
def rope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    interleaved: bool = False,
    offset: int = 0,
    backend: str | None = None,
) -> None:
    """Turns pairs of dims of q and k in place: (a, b) becomes (a cos - b sin, b cos + a sin).

    Args:
        q: [T, H, D].
        k: [T, Hkv, D], or None.
        positions: [T]. Each token's row of `cos_sin`.
        cos_sin: [P, R]. A row is R/2 cosines, then R/2 sines.
        interleaved: Pairs dim 2i with 2i + 1, in place of i with i + R/2.
        offset: The first of the R dims that turn. The rest stay.
    """
