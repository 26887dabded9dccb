"""The right answer to a call of `route`, in fp64."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.testing.accuracy import as_ranges

# Biased scores are compared in fp32, which cannot order two that are closer than this, relatively.
_BLUR = 1e-6


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    """In the type of the logits."""
    if scoring == "softmax":
        return logits.softmax(dim=-1)
    return logits.sigmoid() if scoring == "sigmoid" else functional.softplus(logits, 1, 40).sqrt()


def _ranking(values: Tensor) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices


class RouteExpectation:
    """Takes `route`'s arguments."""

    def __init__(
        self,
        logits: Tensor,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        self._renormalize, self._scale = renormalize, scale
        self._scores = scores_of(logits.double(), scoring)
        self._merits = logits.double() if bias is None else self._scores + bias
        self._blur = torch.zeros_like(self._merits[:, :1])
        if bias is not None:
            self._blur = _BLUR * (self._scores + bias.abs()).amax(dim=1, keepdim=True)

        runs = self._merits.unflatten(1, (groups, -1))
        ratings = runs.topk(1 if bias is None else min(2, runs.shape[2])).values.sum(dim=2)
        order = _ranking(ratings)
        edge = ratings.gather(1, order[:, top_groups - 1 : top_groups + 1])
        gap = edge[:, :1] - edge[:, -1:]
        self._groups_are_close = ((gap > 0) & (gap < 2 * self._blur))[:, 0]

        kept = torch.zeros_like(order, dtype=torch.bool).scatter(1, order[:, :top_groups], True)
        ids = _ranking(self._merits)
        competing = ids[kept.gather(1, ids // runs.shape[2])]
        competing = competing.view(len(ids), top_groups * runs.shape[2])
        self.ids = competing[:, :top_k]

        edge = self._merits.gather(1, competing[:, top_k - 1 : top_k + 1])
        gap = edge[:, :1] - edge[:, -1:]
        self.close_calls = self._groups_are_close | ((gap > 0) & (gap <= self._blur))[:, 0]
        """The tokens for which fp32 may choose another set of experts."""

    def weights(self, ids: Tensor) -> Tensor:
        """Those of these choices, in fp64."""
        scores = self._scores.gather(1, ids)
        if self._renormalize:
            scores = scores / scores.sum(dim=1, keepdim=True)
        return scores * self._scale

    def fault(self, ids: Tensor, weights: Tensor) -> str | None:
        """Ids may differ from fp64's only between experts that are nearly tied, but not exactly."""
        if (ids.dtype, weights.dtype) != (torch.int32, torch.float32):
            return f"gave {ids.dtype} and {weights.dtype}"
        if ids.shape != self.ids.shape or ((ids < 0) | (ids >= self._merits.shape[1])).any():
            return f"ids of shape {list(ids.shape)} are not a choice of experts"
        ids = ids.long()
        gaps = (self._merits.gather(1, ids) - self._merits.gather(1, self.ids)).abs()
        differs = ids != self.ids
        close = (gaps <= self._blur).all(dim=1) & (gaps > 0).any(dim=1)
        distinct = ids.sort().values.diff().all(dim=1)
        right = (~differs.any(dim=1) | close | self._groups_are_close) & distinct
        if not right.all():
            return f"ids are wrong in tokens {as_ranges((~right).nonzero())}"

        floor = math.ldexp(abs(self._scale), -120)
        right = weights.double().isclose(self.weights(ids), 1e-5, floor, equal_nan=True)
        tokens = (~right).any(dim=1).nonzero()
        return f"weights are wrong in tokens {as_ranges(tokens)}" if len(tokens) else None
