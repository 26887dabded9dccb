"""The tensors that calls make.

These functions serve fake tensors too, whose sizes may be symbols. Direct calls follow the same
rules in src/python/outputs.cpp.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _widened(dtype: torch.dtype) -> torch.dtype:
    if dtype in FLOAT8:
        return torch.bfloat16
    return torch.int32 if dtype == torch.int8 else dtype


def new_output(q: Tensor, v: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's output, with its dimensions in memory in the order of q's."""
    dtype = dtype or _widened(q.dtype)
    shape, value_dim = q.shape, v.shape[-1]
    if shape[-1] == value_dim:
        return torch.empty_like(q, dtype=dtype)
    return q.new_empty_strided(*_output_layout(shape, q.stride(), value_dim), dtype=dtype)


def _output_layout(
    q_shape: tuple[int, ...], q_strides: tuple[int, ...], value_dim: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = (*q_shape[:-1], value_dim)
    # A dimension that is broadcast, or has one element, says nothing about order: it stays put.
    order = list(range(len(shape)))
    movable = [axis for axis in order if q_shape[axis] > 1 and q_strides[axis] != 0]
    for place, axis in zip(movable, sorted(movable, key=lambda a: -q_strides[a]), strict=True):
        order[place] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= torch.sym_max(shape[axis], 1)
    return shape, tuple(strides)


def new_lse(q: Tensor) -> Tensor:
    """[B,H,Sq] for dense queries, and [H,Tq] for packed ones."""
    *rows, _ = q.shape
    if len(rows) == 2:
        rows.reverse()
    return q.new_empty(rows, dtype=torch.float32)


def new_product(a: Tensor, b: Tensor, dtype: torch.dtype | None, *, grouped: bool) -> Tensor:
    """Row-major, whatever the operands are."""
    shape: list[int] = []
    if a.dim() >= 2 and b.dim() >= 2:  # If not, the library will word the error.
        b_leads = not grouped and b.dim() == 3 and (a.dim() != 3 or a.shape[0] == 1)
        shape = [*(b if b_leads else a).shape[:-2], a.shape[-2], b.shape[-1]]
    return a.new_empty(shape, dtype=dtype or _widened(a.dtype))


def new_scale(x: Tensor, block: Sequence[int]) -> Tensor:
    """A value for each block of x."""
    counts = [
        (size + side - 1) // side if side > 0 else torch.sym_min(size, 1)
        for size, side in zip(x.shape[-2:], block, strict=False)
    ]
    return x.new_empty([*x.shape[:-2], *counts], dtype=torch.float32)
