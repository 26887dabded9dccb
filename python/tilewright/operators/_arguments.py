"""The arguments of a plain call, as a value. Each field means what it does in that call.

Making one checks nothing, so that `explain` can say what is wrong with it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tilewright._ops.attention import attention, paged_attention, varlen_attention
from tilewright._ops.gemm import gemm, grouped_gemm
from tilewright._ops.moe import moe
from tilewright._parameters import Kind, Weights, check


@dataclass(eq=False, init=False)
class Arguments:
    """What every operation's arguments offer.

    A subclass that names a call is a dataclass of that call's parameters: the positional ones, then
    `out`, then the keywords.
    """

    call: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, call: Callable[..., Any] | None = None) -> None:
        if call is None:
            return
        taken = {"backend", "out_dtype", *(each.name.lower() for each in fields(cls))}
        parameters = inspect.signature(call).parameters
        cls.call, cls.__annotations__ = staticmethod(call), {}
        for name, each in parameters.items():
            if name not in taken:
                cls.__annotations__[name] = each.annotation
                if each.default is not each.empty:
                    setattr(cls, name, field(default=each.default, kw_only=name != "out"))
        dataclass(cls, eq=False)

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def keywords(self) -> dict[str, Any]:
        """Those of `call`. Raises ValueError for a request that it has no way to express."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(eq=False, init=False)
class _ProductArguments(Arguments):
    A: Tensor
    B: Weights
    out: Tensor
    accumulator_type: torch.dtype

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        a, b, asked = keywords.pop("A"), keywords.pop("B"), keywords.pop("accumulator_type")
        needed = torch.int32 if isinstance(a, Tensor) and a.dtype == torch.int8 else torch.float32
        if asked is not needed:
            check("accumulator_type", Kind.DTYPE, asked)
            raise ValueError(f"accumulator_type is {asked}, but must be {needed}, given A's dtype")
        return {"a": a, "b": b, **keywords}


class GemmArguments(_ProductArguments, call=gemm):
    """For `gemm`: A is [M, K] or [L, M, K], and B is [K, N] or [L, K, N]."""


class GroupedGemmArguments(_ProductArguments, call=grouped_gemm):
    """For `grouped_gemm`: A is [T, K] or [1, T, K], B is [G, K, N], and there are G offsets."""


class MoeArguments(Arguments, call=moe):
    """For `moe`. An operator runs both of its GEMMs."""


class AttentionArguments(Arguments, call=attention):
    """For `attention`."""


class VarlenAttentionArguments(Arguments, call=varlen_attention):
    """For `varlen_attention`."""


class PagedAttentionArguments(Arguments, call=paged_attention):
    """For `paged_attention`."""
