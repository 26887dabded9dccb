"""The right answer to a call of `rms_norm`, in fp64."""

from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.invocation import PlainCall
from tilewright.testing.memory import guarded, poisoned
from tilewright.testing.trials import Outputs, Trial


class NormExpectation:
    """Takes `rms_norm`'s arguments, and changes none of them."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor | None,
        eps: float = 1e-6,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> None:
        self.total = x if residual is None else (residual.float() + x.float()).to(residual.dtype)
        values = self.total.double()
        self._exact = values * (values.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
        if weight is not None:
            self._exact *= weight.double() + weight_offset

    def fault(self, out: Tensor, *, strict: bool = True) -> str | None:
        """If `strict`, each value may be rounded once, and otherwise a few times."""
        limits = torch.finfo(out.dtype)
        error = (limits.eps / 2 + 1e-6) * (1 if strict else 8)
        right = out.double().isclose(self._exact, error, limits.tiny, equal_nan=True)
        rows = (~right).any(dim=-1).flatten().nonzero()
        return f"out is wrong in rows {as_ranges(rows)}" if len(rows) else None


def rms_norm_trial(
    x: Tensor,
    weight: Tensor | None,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "contiguous",
    **options: Any,
) -> Trial:
    """Every run gets its own copy of the residual. `layout` is that of what the call writes."""
    expectation = NormExpectation(x, weight, residual=residual, **options)
    latest: Outputs = {}

    def new_outputs() -> Outputs:
        latest["out"] = poisoned(x.shape, out_dtype or x.dtype, x.device, layout)
        if residual is not None:
            latest["residual"] = guarded(residual, layout)
        return latest.copy()

    def judge(out: Tensor) -> str | None:
        if residual is not None and not latest["residual"].equal(expectation.total):
            return "residual is not the rounded sum"
        return expectation.fault(out)

    problem = PlainCall(tilewright.rms_norm, (x,), {"weight": weight, **options})
    return Trial(problem, judge, new_outputs)
