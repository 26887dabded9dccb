"""An expert layer in any form: one `moe` call where that fits, and two grouped GEMMs if not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import tilewright as tw

BLOCKS = (1, 128)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass
class Gate:
    """The gates that `moe` fuses, by its keywords."""

    activation: str = "silu"
    interleaved: bool = False
    limit: float | None = None
    silu_alpha: float = 1.0
    up_offset: float = 0.0

    def __call__(self, both: Tensor) -> Tensor:
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            return gate * torch.sigmoid(self.silu_alpha * gate) * (up + self.up_offset)
        return ACTIVATIONS[self.activation](gate) * (up + self.up_offset)


class Projection(NamedTuple):
    weight: Tensor  # [E,outputs,inputs]
    bias: Tensor | None = None
    scale: Tensor | None = None  # Of fp8 weights, in their order of dimensions.
    # How the input of fp8 weights is rounded: by `quantize`'s block, or with one given scale.
    rounding: tuple[int, int] | Tensor = BLOCKS

    def apply(self, rows: Tensor, offsets: Tensor, routed: Tensor, out: torch.dtype) -> Tensor:
        """`routed` [rows,1] marks the rows that belong to an expert."""
        if self.scale is None:
            return tw.grouped_gemm(rows, self.weight.mT, offsets, bias=self.bias, out_dtype=out)
        dtype = self.weight.dtype
        if isinstance(self.rounding, Tensor):
            scale, largest = self.rounding, torch.finfo(dtype).max
            saturated = (rows.float() / scale).clamp(-largest, largest)
            values = saturated.where(rows.isfinite(), torch.nan).to(dtype)
        else:
            if self.rounding[0] != 1:  # Rows share a scale, which unrouted ones must not set.
                rows = rows.where(routed, 0)
            values, scale = tw.quantize(rows, self.rounding, dtype=dtype)
        return tw.grouped_gemm(
            values,
            self.weight.mT,
            offsets,
            bias=self.bias,
            a_scale=scale,
            b_scale=self.scale.mT,
            out_dtype=out,
        )


def run_experts(
    x: Tensor,
    up: Projection,
    activate: Callable[[Tensor], Tensor],
    down: Projection,
    ids: Tensor,
    weights: Tensor,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`activate` maps rows of the first GEMM to rows of the second's input.

    `finish` maps rows of the second GEMM, and their experts' ids, to the rows to be weighted.
    """
    by_block = not isinstance(up.rounding, Tensor) and up.rounding == BLOCKS
    if not isinstance(activate, Gate) or not by_block or finish is not None:
        return _in_steps(x, up, activate, down, ids, weights, finish)
    return tw.moe(
        x,
        up.weight,
        down.weight,
        ids,
        weights,
        activation=activate.activation,
        gate_up_bias=up.bias,
        down_bias=down.bias,
        gate_up_scale=up.scale,
        down_scale=down.scale,
        interleaved=activate.interleaved,
        limit=activate.limit,
        silu_alpha=activate.silu_alpha,
        up_offset=activate.up_offset,
    )


def _in_steps(
    x: Tensor,
    up: Projection,
    activate: Callable[[Tensor], Tensor],
    down: Projection,
    ids: Tensor,
    weights: Tensor,
    finish: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    experts = len(up.weight)
    known = (ids >= 0) & (ids < experts)
    # Other ids sort past the last group, where a grouped GEMM gives zeros.
    by_expert, order = ids.where(known, experts).flatten().sort(stable=True)
    every_expert = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(by_expert, every_expert, right=True)
    routed = (by_expert < experts)[:, None]

    hidden = activate(up.apply(x[order // ids.shape[1]], offsets, routed, x.dtype)).to(x.dtype)
    if finish is None:  # An expert's output may fit in fp16 only once it is weighted.
        rows = down.apply(hidden, offsets, routed, torch.float32)
    else:
        rows = down.apply(hidden, offsets, routed, x.dtype)
        rows = finish(rows, by_expert.clamp(max=experts - 1)).where(routed, 0)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
    total: Tensor = (by_token * weights.where(known, 0).float()[..., None]).sum(dim=1)
    return total.to(x.dtype)
