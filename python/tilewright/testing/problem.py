"""The arguments of one call, held so that it can be repeated, and their form for attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeVar

import torch

import tilewright


class Request(NamedTuple):
    """Where one request's rows lie. A start is 0 if the request has a batch index or pages."""

    q_start: int
    q_len: int
    kv_start: int
    kv_len: int


def is_fp8(dtype: torch.dtype) -> bool:
    """Whether this is e4m3 or e5m2."""
    return dtype.is_floating_point and dtype.itemsize == 1


def type_name(dtype: torch.dtype) -> str:
    """A type's name without its module, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


_Self = TypeVar("_Self", bound="Invocation")


class Invocation:
    """A function of the library with its arguments. Subclasses are dataclasses."""

    options: dict[str, Any]

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        raise NotImplementedError

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """The positional ones."""
        raise NotImplementedError

    def tensors(self) -> list[torch.Tensor]:
        """All that are among the arguments and the options."""
        values = (*self.arguments, *self.options.values())
        return [value for value in values if isinstance(value, torch.Tensor)]

    def with_options(self: _Self, **options: object) -> _Self:
        """The same tensors with more options, or other values for them."""
        return replace(self, options=self.options | options)  # type: ignore[type-var]

    def run(self, **options: object) -> Any:
        """Makes the call, with further options such as `backend` or `out`."""
        return self.call(*self.arguments, **self.options | options)

    def operators(self, **options: object) -> list[str]:
        """The names of the operators that support the call, fastest first."""
        choices = tilewright.supported_operators(
            self.call, *self.arguments, **self.options | options
        )
        return [choice.name for choice in choices]

    def __str__(self) -> str:
        """One line that holds what is needed to understand a failure."""
        options = (f"{name}={_brief(value)}" for name, value in self.options.items())
        return " ".join([self.call.__name__, *map(_brief, self.arguments), *options])


@dataclass(frozen=True)
class PlainCall(Invocation):
    """A call about which nothing more needs to be known."""

    function: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return self.function

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """The positional ones."""
        return self.inputs


@dataclass(frozen=True)
class Problem(Invocation):
    """One attention call. `indices` are its positional arguments after `v`, and tell which."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    indices: tuple[torch.Tensor, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["dense", "packed", "paged"]:
        """How the keys are stored."""
        if not self.indices:
            return "dense"
        return "packed" if len(self.indices) == 2 else "paged"

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        calls: dict[str, Callable[..., Any]] = {
            "dense": tilewright.attention,
            "packed": tilewright.varlen_attention,
            "paged": tilewright.paged_attention,
        }
        return calls[self.kind]

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """The positional ones."""
        return self.q, self.k, self.v, *self.indices

    @property
    def batch(self) -> int:
        """The number of requests."""
        return len(self.indices[0]) - 1 if self.indices else len(self.q)

    @property
    def heads(self) -> int:
        """The number of query heads."""
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        """The number of KV heads."""
        return self.k.shape[2 if self.kind == "paged" else 1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        return (*self.q.shape[:-1], self.v.shape[-1])

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of a new output, which is the one that the accuracy rule speaks of."""
        return torch.bfloat16 if is_fp8(self.q.dtype) else self.q.dtype

    @property
    def band(self) -> tuple[int, int]:
        """How many keys a query sees to its left and to its right; -1 stands for all."""
        left, right = self.options.get("window") or (-1, -1)
        return left, 0 if self.options.get("causal", self.kind == "paged") else right

    def requests(self) -> list[Request]:
        """Reads the lengths as they are now, which waits for the device."""
        if self.kind == "dense":
            return [Request(0, self.q.shape[2], 0, self.k.shape[2])] * self.batch
        queries, keys = self.indices[0].tolist(), self.indices[1].tolist()
        key_ranges = pairwise(keys) if self.kind == "packed" else ((0, end) for end in keys)
        return [
            Request(q_start, q_end - q_start, kv_start, kv_end - kv_start)
            for (q_start, q_end), (kv_start, kv_end) in zip(
                pairwise(queries), key_ranges, strict=True
            )
        ]

    def __str__(self) -> str:
        """One line that holds what is needed to understand a failure."""
        parts = [self.kind, *(f"{name}={_brief(getattr(self, name))}" for name in "qkv")]
        if self.indices:
            lengths = [f"{request.q_len}/{request.kv_len}" for request in self.requests()]
            more = f",... ({len(lengths)})" if len(lengths) > 8 else ""
            parts.append(f"q/kv lengths={','.join(lengths[:8])}{more}")
        parts += [f"{name}={_brief(value)}" for name, value in self.options.items()]
        return " ".join(parts)


def _brief(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    strides = "" if value.is_contiguous() else f"@{list(value.stride())}"
    shift = f"+{value.data_ptr() % 16}B" if value.data_ptr() % 16 else ""
    return f"{type_name(value.dtype)}{list(value.shape)}{strides}{shift}".replace(" ", "")
