"""What the gemm, grouped and moe suites share: types and scales, and the check."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from tilewright.bench.suite import Case, Contender, Shape
from tilewright.testing import ExpertLayer, Operands, Product, ProductExpectation
from tilewright.testing.problem import is_fp8

_SCALES = ("block", "line", "tensor")
_ORDERS = {"row": "contiguous", "column": "column_major"}


@dataclass(frozen=True, kw_only=True)
class ProductShape(Shape):
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    scales: str | None = None  # For fp8, which by default has a scale for each block.
    a_order: str = "row"
    b_order: str = "column"  # Of b as [K,N]: a linear layer's weight, transposed.

    def __post_init__(self) -> None:
        if self.scales and not is_fp8(self.dtype):
            raise ValueError("scales are only for e4m3 and e5m2")
        for key, allowed in (("scales", _SCALES), ("a_order", _ORDERS), ("b_order", _ORDERS)):
            if (value := getattr(self, key)) and value not in allowed:
                raise ValueError(f"{key} is {value!r}, but must be one of {', '.join(allowed)}")

    @property
    def scale_kind(self) -> str | None:
        return (self.scales or "block") if is_fp8(self.dtype) else None

    def matmul_speed(self) -> float:
        return 2 if is_fp8(self.dtype) else 1

    def bytes_of(self, rows: int, matrices: int) -> float:
        """Those of a, of b and of the output. Scales are left out."""
        operands = (rows + matrices * self.n) * self.k * self.dtype.itemsize
        return operands + rows * self.n * max(self.dtype.itemsize, 2)

    def operands(self, device: torch.device, seed: int) -> Operands:
        return Operands(
            dtype=self.dtype,
            device=device,
            layouts=(_ORDERS[self.a_order], _ORDERS[self.b_order]),
            scales=(self.scale_kind, self.scale_kind),
            seed=seed,
        )


def case_of(problem: Product | ExpertLayer, contenders: Sequence[Contender], rows: int) -> Case:
    """Checks about this many whole rows against fp64."""
    count = problem.out_shape[0]
    sample = [0, count - 1, *random.Random(0).sample(range(count), min(rows, count))]
    return Case(contenders, cache(lambda: ProductExpectation(problem, sample)))


def by_row(times: dict[str, tuple[float, float]]) -> dict[str, float]:
    """Each shape's times in bf16 and in fp8, under the names of its two rows."""
    return {
        name + suffix: time
        for name, pair in times.items()
        for suffix, time in zip(("", "-fp8"), pair, strict=True)
    }
