"""The arguments of one call to `attention`, `varlen_attention` or `paged_attention`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch

import tilewright
from tilewright.testing.invocation import Invocation, brief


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
        if self.options.get("tree_mask") is not None:
            return left, -1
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
        parts = [self.kind, *(f"{name}={brief(getattr(self, name))}" for name in "qkv")]
        if self.indices:
            lengths = [f"{request.q_len}/{request.kv_len}" for request in self.requests()]
            more = f",... ({len(lengths)})" if len(lengths) > 8 else ""
            parts.append(f"q/kv lengths={','.join(lengths[:8])}{more}")
        parts += [f"{name}={brief(value)}" for name, value in self.options.items()]
        return " ".join(parts)
