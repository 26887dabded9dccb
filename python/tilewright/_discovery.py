"""Asks the library about a call's operators, without making the call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from tilewright import _attention, _autocast, _calls, _layouts, _products
from tilewright._calls import Call, Inputs
from tilewright._parameters import REAL_DEVICES, Kind, check

_CALLS: dict[Callable[..., Any], Call] = {
    _attention.attention: _calls.ATTENTION,
    _attention.varlen_attention: _calls.VARLEN_ATTENTION,
    _attention.paged_attention: _calls.PAGED_ATTENTION,
    _attention.write_kv_cache: _calls.WRITE_KV_CACHE,
    _attention.merge_attention: _calls.MERGE_ATTENTION,
    _products.gemm: _calls.GEMM,
    _products.grouped_gemm: _calls.GROUPED_GEMM,
    _products.moe: _calls.MOE,
    _products.quantize: _calls.QUANTIZE,
}


@dataclass(frozen=True)
class OperatorMetadata:
    """A kernel, whatever the call. include/tilewright/operators.h explains the fields."""

    name: str
    backend: str
    tile_rows: int
    tile_columns: int
    tile_depth: int
    stages: int
    cluster: int
    band: int
    splits: int


@dataclass(frozen=True)
class OperatorChoice(OperatorMetadata):
    """A kernel that can run a call. Pass its name as `backend` to run it."""

    workspace_bytes: int

    @property
    def metadata(self) -> OperatorMetadata:
        """All but what depends on the call."""
        return OperatorMetadata(*(getattr(self, each.name) for each in fields(OperatorMetadata)))


class Inquiry:
    """One call's arguments, as the library needs them for questions. It allocates no outputs."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if function not in _CALLS:
            raise TypeError(
                f"call must be an operation such as tilewright.attention, not {function!r}"
            )
        self._call = _CALLS[function]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given.get("beta", 0) is None:
            given["beta"] = 0.0 if given["c"] is None else 1.0
        inputs = tuple(given.get(name) for name in self._call.parameters)
        out, self._backend = given.get("out"), given["backend"]
        self._call.check(inputs, out, self._backend, (*REAL_DEVICES, "meta"))
        check("return_lse", Kind.FLAG, given.get("return_lse", True))
        if out is None:
            inputs = _autocast.cast(self._call.autocast, inputs, torch.empty_like)

        new_out, second = self._call.new_outputs(_without_memory(inputs))
        outputs = (
            new_out if out is None else out,
            second if given.get("return_lse", True) else None,
        )
        *described, first_layout, second_layout = _layouts.describe((*inputs, *outputs))
        gpu = described[0].gpu
        if out is None and first_layout is not None:
            first_layout = first_layout._replace(gpu=gpu)
        self._arguments = (
            tuple(described),
            first_layout,
            second_layout and second_layout._replace(gpu=gpu),
        )

    def operators(self, target: str | None = None) -> list[OperatorChoice]:
        records = self._call.list_operators(*self._arguments, self._backend, target)
        return [OperatorChoice(**record) for record in records]

    def explain(self, target: str | None = None) -> list[str]:
        return list(self._call.explain(*self._arguments, self._backend, target))

    def workspace_size(self, target: str | None = None) -> int:
        return int(self._call.workspace_size(*self._arguments, self._backend, target))


def _without_memory(inputs: Inputs) -> Inputs:
    return tuple(
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        if isinstance(x, Tensor)
        else x
        for x in inputs
    )


def supported_operators(
    call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> list[OperatorChoice]:
    """The kernels that could run `call(*args, **kwargs)`, fastest first. Nothing is run.

    `backend` narrows the list, and the reference is in it only when named there.
    """
    return Inquiry(call, *args, **kwargs).operators()


def workspace_size(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """The bytes that `call(*args, **kwargs)` would borrow from torch's allocator."""
    return Inquiry(call, *args, **kwargs).workspace_size()
