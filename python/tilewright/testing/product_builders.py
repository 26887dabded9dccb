"""Seeded random GEMMs and expert layers, in poisoned memory, with results of about 1 in size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from tilewright._parameters import Weights
from tilewright.testing.checkpoints import Scheme, random_checkpoint
from tilewright.testing.memory import bits, guarded, poisoned
from tilewright.testing.problem import is_fp8
from tilewright.testing.products import SCALE_BLOCK, ExpertLayer, Product, RoutedLayer

# A Python number; a tensor of one value; a value for each row of a or column of b; one a block.
SCALES = ("number", "tensor", "line", "block")


@dataclass(frozen=True, kw_only=True)
class Operands:
    """How a and b are stored. In an expert layer, x is a and the weights are b."""

    dtype: torch.dtype = torch.bfloat16
    b_dtype: torch.dtype | None = None  # By default, `dtype`.
    device: torch.device | str = "cpu"
    layouts: tuple[str, str] = ("contiguous", "column_major")  # Of [M,K] and [K,N]; see `memory`.
    scales: tuple[str | None, str | None] = (None, None)  # Each one of SCALES.
    index_dtype: torch.dtype = torch.int32
    seed: int = 0
    scale_block: int = SCALE_BLOCK
    scheme: Scheme | None = None  # Then b is packed, with no type, layout or further scale.


class _Source:
    """Draws the tensors of one problem from one random stream."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.generator = torch.Generator(operands.device).manual_seed(operands.seed)

    def uniform(self, shape: Sequence[int], low: float, high: float) -> torch.Tensor:
        values = torch.empty(shape, device=self.operands.device)
        return values.uniform_(low, high, generator=self.generator)

    def normal(
        self, shape: Sequence[int], dtype: torch.dtype, layout: str, deviation: float
    ) -> torch.Tensor:
        tensor = poisoned(shape, dtype, self.operands.device, layout)
        if dtype.is_floating_point and not is_fp8(dtype):
            return tensor.normal_(0, deviation, generator=self.generator)
        values = torch.empty_like(tensor, dtype=torch.float16)
        values.normal_(0, deviation, generator=self.generator)
        values.clamp_(*((-448, 448) if is_fp8(dtype) else (-128, 127)))
        bits(tensor).copy_(bits(values.to(dtype)))
        return tensor

    def a(self, shape: Sequence[int]) -> tuple[torch.Tensor, dict[str, Any]]:
        """The operand, and its scale as an option."""
        rows, depth = shape[-2:]
        shapes = {"tensor": (), "line": (rows, 1), "block": (rows, self._blocks(depth))}
        return self._scaled("a", shape, 1.0, shapes)

    def b(self, shape: Sequence[int], *, grouped: bool) -> tuple[Weights, dict[str, Any]]:
        """The same for b, whose scales differ by group but not within a batch."""
        depth, columns = shape[-2:]
        if scheme := self.operands.scheme:
            rows = (*shape[:-2], columns)
            return random_checkpoint((*rows, depth), scheme, self.generator).pack(), {}
        groups = tuple(shape[:1]) if grouped else ()
        shapes = {
            "tensor": groups,
            "line": (*groups, 1, columns),
            "block": (*groups, self._blocks(depth), self._blocks(columns)),
        }
        return self._scaled("b", shape, max(depth, 1) ** -0.5, shapes)

    def _scaled(
        self, name: str, shape: Sequence[int], deviation: float, shapes: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        operands, side = self.operands, "ab".index(name)
        dtype = (side and operands.b_dtype) or operands.dtype
        kind, stored = operands.scales[side], deviation
        if dtype == torch.int8 or (kind and is_fp8(dtype)):
            stored = 48.0
        elif kind or is_fp8(dtype):
            stored = 0.25
        tensor = self.normal(shape, dtype, operands.layouts[side], stored)
        if kind is None:
            return tensor, {}
        usual = deviation / stored
        if kind == "number":
            return tensor, {f"{name}_scale": 0.75 * usual}
        return tensor, {f"{name}_scale": guarded(self.uniform(shapes[kind], usual / 2, 2 * usual))}

    def _blocks(self, extent: int) -> int:
        return -(-extent // self.operands.scale_block)


def gemm_problem(
    m: int, n: int, k: int, operands: Operands, *, batch: int | None = None, **options: Any
) -> Product:
    """A call to `gemm` with these options."""
    source, leading = _Source(operands), () if batch is None else (batch,)
    a, a_scale = source.a((*leading, m, k))
    b, b_scale = source.b((*leading, k, n), grouped=False)
    return Product(a, b, None, a_scale | b_scale | options)


def grouped_problem(
    sizes: Sequence[int], n: int, k: int, operands: Operands, *, padding: int = 0, **options: Any
) -> Product:
    """A call to `grouped_gemm`, with `padding` rows of poison after the last group's."""
    source = _Source(operands)
    a, a_scale = source.a((sum(sizes) + padding, k))
    bits(a[sum(sizes) :]).fill_(-1)
    b, b_scale = source.b((len(sizes), k, n), grouped=True)
    ends = torch.tensor(list(accumulate(sizes)), dtype=operands.index_dtype, device=a.device)
    return Product(a, b, guarded(ends), a_scale | b_scale | options)


def expert_layer(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    operands: Operands,
    **options: Any,
) -> ExpertLayer:
    """A call to `moe` with uniform routing. 8-bit weights need a scale for b."""
    source = _Source(operands)
    x, _ = source.a((tokens, hidden))
    weights = []
    for name, shape in (("gate_up", (hidden, 2 * width)), ("down", (width, hidden))):
        matrices, scale = source.b((experts, *shape), grouped=True)
        weights.append(matrices.mT if isinstance(matrices, torch.Tensor) else matrices)
        if scale:
            options[f"{name}_scale"] = guarded(scale["b_scale"].mT)
    ids = source.uniform((tokens, experts), 0, 1).topk(top_k).indices.to(operands.index_dtype)
    shares = source.uniform((tokens, top_k), 0.5, 1.5) / top_k
    return ExpertLayer(x, weights[0], weights[1], guarded(ids), guarded(shares), options)


def routed_layer(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    operands: Operands,
    **options: Any,
) -> RoutedLayer:
    """The same for `routed_moe`. The logits have x's type."""
    layer = expert_layer(tokens, experts, top_k, hidden, width, operands, **options)
    source = _Source(replace(operands, seed=operands.seed + 1))
    logits = source.normal((tokens, experts), operands.dtype, "contiguous", 1.0)
    options = {"top_k": top_k} | layer.options
    return RoutedLayer(layer.x, logits, layer.w_gate_up, layer.w_down, options)
