"""What the gemm, grouped and moe suites share: types and scales, and the check."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from tilewright.bench.suite import Case, Contender, OperandType, Shape
from tilewright.testing import ExpertLayer, Operands, Product, ProductExpectation, Scheme
from tilewright.testing.problem import is_fp8

_SCALES = ("block", "line", "tensor")
_ORDERS = {"row": "contiguous", "column": "column_major"}
PACKED_SCHEMES = {
    "int4": Scheme("int4"),
    "int4-zeros": Scheme("int4", zeros=True),
    "mxfp4": Scheme("mxfp4"),
    "nvfp4": Scheme("nvfp4"),
}
_BYTE_WEIGHTS = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}


def check_weights(weights: str | None, dtype: torch.dtype, *depths: int) -> None:
    """For the key `weights`, which names narrow ones under inputs of `dtype`."""
    if weights is None:
        return
    if weights not in (allowed := PACKED_SCHEMES | _BYTE_WEIGHTS):
        raise ValueError(f"weights is {weights!r}, but must be one of {', '.join(allowed)}")
    if dtype.itemsize != 2:
        raise ValueError("weights is only for a dtype of fp16 or bf16")
    for k in depths:
        if weights in PACKED_SCHEMES and k % (group := PACKED_SCHEMES[weights].group_size(k)):
            raise ValueError(f"{weights} has groups of {group}, which do not divide {k}")


def weight_bytes(weights: str | None, dtype: torch.dtype, n: int, k: int) -> float:
    """Of one matrix. Only the scales of 4-bit weights are worth counting."""
    if weights in PACKED_SCHEMES:
        return PACKED_SCHEMES[weights].bytes_for(n, k)
    return n * k * (1 if weights else dtype.itemsize)


def with_weights(operands: Operands, weights: str | None) -> Operands:
    if weights in _BYTE_WEIGHTS:
        return replace(operands, b_dtype=_BYTE_WEIGHTS[weights], scales=(None, "line"))
    if weights is None:
        return operands
    # As in a served model, int4's scales have the inputs' type.
    return replace(operands, scheme=replace(PACKED_SCHEMES[weights], scale_dtype=operands.dtype))


@dataclass(frozen=True, kw_only=True)
class ProductShape(Shape):
    n: int
    k: int
    dtype: OperandType = torch.bfloat16
    scales: str | None = None  # For fp8, which by default has a scale for each block.
    a_order: str = "row"
    b_order: str = "column"  # Of b as [K,N]: a linear layer's weight, transposed.
    weights: str | None = None  # Narrower than `dtype`, which is then a's.

    def __post_init__(self) -> None:
        check_weights(self.weights, self.dtype, self.k)
        if self.scales and not is_fp8(self.dtype):
            raise ValueError("scales are only for e4m3 and e5m2")
        for key, allowed in (("scales", _SCALES), ("a_order", _ORDERS), ("b_order", _ORDERS)):
            if (value := getattr(self, key)) and value not in allowed:
                raise ValueError(f"{key} is {value!r}, but must be one of {', '.join(allowed)}")

    @property
    def scale_kind(self) -> str | None:
        return (self.scales or "block") if is_fp8(self.dtype) else None

    def matmul_speed(self) -> float:
        return 2 if self.dtype.itemsize == 1 else 1

    def bytes_of(self, rows: int, matrices: int) -> float:
        """Those of a, of b and of the output."""
        b = matrices * weight_bytes(self.weights, self.dtype, self.n, self.k)
        out_size = 4 if self.dtype == torch.int8 else max(self.dtype.itemsize, 2)
        return b + rows * (self.k * self.dtype.itemsize + self.n * out_size)

    def operands(self, device: torch.device, seed: int) -> Operands:
        operands = Operands(
            dtype=self.dtype,
            device=device,
            layouts=(_ORDERS[self.a_order], _ORDERS[self.b_order]),
            scales=(self.scale_kind, self.scale_kind),
            seed=seed,
        )
        return with_weights(operands, self.weights)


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
