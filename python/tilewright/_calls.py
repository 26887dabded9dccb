"""Each operation as the compiled library sees it: its inputs, in order, and its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._native import library
from tilewright._parameters import Kind, check

Inputs = tuple[Any, ...]
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Call:
    name: str
    parameters: dict[str, Kind]
    """The inputs, in the order in which src/python/reader.cpp reads them."""
    direct: Callable[[Inputs, Tensor | None, bool, str | None], Any]
    """The whole call, given `out`, `return_lse` and `backend`. If torch's dispatcher is needed, or
    an argument is of a wrong kind, it does nothing and returns NotImplemented."""
    run: Callable[[Inputs, Tensor | None, Tensor | None, str | None], None]
    """Fills a given output and LSE, whatever autograd or a tracer may think."""
    list_operators: Callable[[Inputs, Tensor | None, Tensor | None, str | None], Any]
    """Takes what `run` takes."""

    def check(self, inputs: Inputs, out: Any, backend: Any) -> None:
        """Raises if any argument is of a kind that the library cannot be given."""
        for (name, kind), value in zip(self.parameters.items(), inputs, strict=True):
            check(name, kind, value)
            if name in _SHAPING and value.dim() == 0:
                raise ValueError(f"{name} has no dimensions, but needs 3 or 4") from None
        check("out", Kind.OPTIONAL_TENSOR, out)
        check("backend", Kind.NAME, backend)


# The arguments that outputs take their shape from, before C++ has seen them.
_SHAPING = ("q", "v", "v_cache")


def _describe(name: str, tensors: str, **others: Kind) -> Call:
    functions = library.operations()[name]
    parameters = dict.fromkeys(tensors.split(), Kind.TENSOR) | others
    return Call(name, parameters, **functions)


_OPTIONS = {
    "causal": Kind.FLAG,
    "scale": Kind.NUMBER,
    "window": Kind.WINDOW,
    "softcap": Kind.NUMBER,
    "sinks": Kind.OPTIONAL_TENSOR,
    "alibi_slopes": Kind.OPTIONAL_TENSOR,
    "batch_invariant": Kind.FLAG,
}

ATTENTION = _describe("attention", "q k v", mask=Kind.OPTIONAL_TENSOR, **_OPTIONS)
VARLEN_ATTENTION = _describe("varlen_attention", "q k v cu_seqlens_q cu_seqlens_k", **_OPTIONS)
PAGED_ATTENTION = _describe(
    "paged_attention",
    "q k_cache v_cache cu_seqlens_q kv_lens block_table",
    q_scale=Kind.SCALE,
    k_scale=Kind.SCALE,
    v_scale=Kind.SCALE,
    out_scale=Kind.SCALE,
    **_OPTIONS,
)
WRITE_KV_CACHE = _describe(
    "write_kv_cache",
    "k v",
    k_cache=Kind.WRITTEN_TENSOR,
    v_cache=Kind.WRITTEN_TENSOR,
    slots=Kind.TENSOR,
    k_scale=Kind.SCALE,
    v_scale=Kind.SCALE,
)
MERGE_ATTENTION = _describe("merge_attention", "out_a lse_a out_b lse_b")


def new_output(q: Tensor, v: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's output, with its dimensions in memory in the order of q's.

    This serves fake tensors too. Direct calls follow the same rules in src/python/outputs.cpp.
    """
    if dtype is None and q.dtype in FLOAT8:
        dtype = torch.bfloat16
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
