"""The RMS norm suite, beside torch's own."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

import tilewright
from tilewright.bench.suite import Case, Contender, Lineup, Shape, Suite, ours
from tilewright.testing.invocation import PlainCall
from tilewright.testing.rms_norm import NormExpectation

_EPS = 1e-6

# FlashInfer 0.7.8's rmsnorm and fused_add_rmsnorm, in a CUDA graph.
_FLASHINFER_MICROSECONDS = {
    "llama-1": 1.6,
    "llama-64": 2.7,
    "llama-4096": 27.1,
    "llama-1-add": 1.7,
    "llama-64-add": 2.7,
    "llama-4096-add": 47.0,
}


@dataclass(frozen=True, kw_only=True)
class NormShape(Shape):
    rows: int
    width: int
    residual: bool = False
    dtype: torch.dtype = torch.bfloat16

    def flops(self) -> float:
        return 4.0 * self.rows * self.width

    def traffic(self) -> float:
        return ((4 if self.residual else 2) * self.rows + 1) * self.width * self.dtype.itemsize


def _by_torch(x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    return functional.rms_norm(
        x if residual is None else residual.add_(x), weight.shape, weight, _EPS
    )


def _prepare(shape: NormShape, lineup: Lineup, sets: int) -> Case:
    generator = torch.Generator(lineup.device).manual_seed(0)
    draw = partial(torch.randn, dtype=shape.dtype, device=lineup.device, generator=generator)
    inputs = [(draw(shape.rows, shape.width), draw(shape.width)) for _ in range(sets)]
    start = draw(shape.rows, shape.width) if shape.residual else None

    def problems() -> list[PlainCall]:
        """Calls add to their residuals, so each contender has its own."""
        copies = (None if start is None else start.clone() for _ in inputs)
        return [
            PlainCall(tilewright.rms_norm, pair, {"residual": copy})
            for pair, copy in zip(inputs, copies, strict=True)
        ]

    contenders = []
    for backend in lineup.backends:
        names = problems()[0].operators() if backend == "each" else [backend]
        contenders += [one for name in names for one in ours(problems(), name)]
    if lineup.peers:
        calls = [partial(_by_torch, *each.arguments, **each.options) for each in problems()]
        contenders.append(Contender("torch", calls))
    return Case(contenders, cache(lambda: NormExpectation(*inputs[0], _EPS, start)))


_PROBE = NormShape(name="probe", rows=1, width=64)

SUITE = Suite(
    name="rms_norm",
    shape_type=NormShape,
    prepare=_prepare,
    peers=lambda _: ["torch"],
    probes={"cpu": _PROBE, "cuda": _PROBE},
    recorded={"flashinfer": _FLASHINFER_MICROSECONDS},
)
