"""Asks the library about a call's operators, without making the call."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from tilewright import _autocast, _layouts
from tilewright._calls import OPERATIONS
from tilewright._parameters import REAL_DEVICES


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
    never_run: bool = field(default=False, kw_only=True)
    """Verified, but never run on its hardware: a call takes it only if it is named or tuned."""


@dataclass(frozen=True)
class OperatorChoice(OperatorMetadata):
    """A kernel that can run a call. Pass its name as `backend` to run it."""

    workspace_bytes: int

    @property
    def metadata(self) -> OperatorMetadata:
        """All but what depends on the call."""
        names = (each.name for each in fields(OperatorMetadata))
        return OperatorMetadata(**{name: getattr(self, name) for name in names})


class Inquiry:
    """One call's arguments, as the library needs them for questions. It allocates no outputs."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if function not in OPERATIONS:
            raise TypeError(
                f"call must be an operation such as tilewright.attention, not {function!r}"
            )
        operation = OPERATIONS[function]
        given = operation.bind(*args, **kwargs)
        operation.check(given, (*REAL_DEVICES, "meta"))
        if given["out"] is None:
            given = _autocast.cast(operation.autocast, given, torch.empty_like)
        self._native, self._values = operation.native, _layouts.describe(given.values())

    def operators(self, target: str | None = None) -> list[OperatorChoice]:
        records = self._native.list_operators(target, *self._values)
        return [OperatorChoice(**record) for record in records]

    def explain(self, target: str | None = None) -> list[str]:
        return list(self._native.explain(target, *self._values))

    def workspace_size(self, target: str | None = None) -> int:
        return int(self._native.workspace_size(target, *self._values))


def supported_operators(
    call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> list[OperatorChoice]:
    """The kernels that could run `call(*args, **kwargs)`, fastest first. Nothing is run.

    `backend` narrows the list, and the reference is in it only when named there. Those that have
    never run on their hardware come last, unless they have won in tuning.
    """
    return Inquiry(call, *args, **kwargs).operators()


def workspace_size(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """The bytes that `call(*args, **kwargs)` would borrow from torch's allocator."""
    return Inquiry(call, *args, **kwargs).workspace_size()
