"""The right answer to a call of `rope`, in fp64."""

from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.invocation import PlainCall
from tilewright.testing.memory import guarded
from tilewright.testing.trials import Outputs, Trial


def rope_table(positions: int, dims: int, base: float = 1e4) -> Tensor:
    """The usual `cos_sin`, in fp64."""
    speeds = base ** (-torch.arange(0, dims, 2, dtype=torch.float64) / dims)
    angles = torch.arange(positions)[:, None] * speeds
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class RopeExpectation:
    """For one of q and k, as it was before the call."""

    def __init__(
        self,
        x: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        interleaved: bool = False,
        offset: int = 0,
    ) -> None:
        cos, sin = cos_sin[positions.long(), None].double().tensor_split(2, dim=-1)
        pairs = torch.arange(cos.shape[-1], device=x.device)
        firsts = offset + (2 * pairs if interleaved else pairs)
        seconds = firsts + (1 if interleaved else len(pairs))
        self._exact = x.to(torch.float64, copy=True)
        a, b = self._exact[..., firsts], self._exact[..., seconds]
        self._exact[..., firsts], self._exact[..., seconds] = a * cos - b * sin, b * cos + a * sin
        self._terms = torch.zeros_like(self._exact)  # 0 where a dim must stay as it is.
        size = (a.abs() + b.abs()) * torch.maximum(cos.abs(), sin.abs())
        self._terms[..., firsts] = self._terms[..., seconds] = size

    def fault(self, out: Tensor, *, strict: bool = True) -> str | None:
        """If `strict`, fp32 arithmetic is rounded once. Otherwise each term may be rounded too."""
        limits, exact = torch.finfo(out.dtype), self._exact
        rounding = (limits.eps / 2 * exact.abs() + limits.eps * limits.tiny) * (self._terms > 0)
        allowed = rounding + self._terms * (3e-7 if strict else 2 * limits.eps)
        right = ((out - exact).abs() <= allowed) | out.double().isclose(exact, 0, 0, equal_nan=True)
        tokens = (~right).flatten(1).any(dim=1).nonzero()
        return f"wrong in tokens {as_ranges(tokens)}" if len(tokens) else None


def rope_trial(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    layout: str = "contiguous",
    **options: Any,
) -> Trial:
    """Every run turns its own copies of q and k, which have this layout."""
    given = {"q": q} if k is None else {"q": q, "k": k}
    wanted = {name: RopeExpectation(x, positions, cos_sin, **options) for name, x in given.items()}

    def new_outputs() -> Outputs:
        return {name: guarded(x, layout) for name, x in given.items()}

    def judge(*turned: Tensor) -> str | None:
        faults = {name: wanted[name].fault(x) for name, x in zip(wanted, turned, strict=True)}
        return "; ".join(f"{name} is {fault}" for name, fault in faults.items() if fault) or None

    keywords = {"k": None, "positions": positions, "cos_sin": cos_sin, **options}
    return Trial(PlainCall(tilewright.rope, (), keywords), judge, new_outputs)
