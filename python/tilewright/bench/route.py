"""The routing suite, beside the steps that transformers' routers take."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.bench.suite import Case, Contender, Lineup, PairCase, Shape, Suite
from tilewright.testing.invocation import PlainCall
from tilewright.testing.route import RouteExpectation, scores_of


@dataclass(frozen=True, kw_only=True)
class RouteShape(Shape):
    tokens: int
    experts: int
    top_k: int
    scoring: str = "softmax"
    bias: bool = False
    groups: int = 1
    top_groups: int = 1
    dtype: torch.dtype = torch.float32

    def flops(self) -> float:
        return self.tokens * self.experts

    def traffic(self) -> float:
        return self.tokens * (self.experts * self.dtype.itemsize + 8 * self.top_k)


@dataclass(frozen=True)
class _Judge:
    expectation: RouteExpectation

    def fault(self, out: Any, /, *, strict: bool) -> str | None:
        return self.expectation.fault(*out)


def _by_torch(logits: Tensor, shape: RouteShape, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = scores_of(logits.float(), shape.scoring)
    merits = scores if bias is None else scores + bias
    if shape.top_groups < shape.groups:
        runs = merits.unflatten(1, (shape.groups, -1))
        ratings = runs.topk(1 if bias is None else 2).values.sum(dim=2)
        dropped = ratings.topk(shape.groups - shape.top_groups, largest=False).indices
        merits = runs.scatter(1, dropped[..., None].expand(-1, -1, runs.shape[2]), -math.inf)
    ids = merits.flatten(1).topk(shape.top_k).indices
    weights = scores.gather(1, ids)
    return ids.int(), weights / weights.sum(dim=1, keepdim=True)


def _prepare(shape: RouteShape, lineup: Lineup, sets: int) -> Case:
    generator = torch.Generator(lineup.device).manual_seed(0)
    draw = partial(torch.randn, device=lineup.device, generator=generator)
    logits = [draw(shape.tokens, shape.experts, dtype=shape.dtype) for _ in range(sets)]
    bias = draw(shape.experts) / 8 if shape.bias else None
    options: dict[str, Any] = {"top_k": shape.top_k, "scoring": shape.scoring, "bias": bias}
    options |= {"groups": shape.groups, "top_groups": shape.top_groups}
    contenders = lineup.ours([PlainCall(tilewright.route, (x,), options) for x in logits])
    if lineup.peers:
        contenders.append(Contender("torch", [partial(_by_torch, x, shape, bias) for x in logits]))
    return PairCase(contenders, lambda: _Judge(RouteExpectation(logits[0], **options)))


_PROBE = RouteShape(name="probe", tokens=1, experts=8, top_k=2)

SUITE = Suite(
    name="route",
    shape_type=RouteShape,
    prepare=_prepare,
    peers=lambda _: ["torch"],
    probes={"cpu": _PROBE, "cuda": _PROBE},
)
