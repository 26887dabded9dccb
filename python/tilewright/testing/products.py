"""The arguments of one call to `gemm`, `grouped_gemm`, `moe` or `routed_moe`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

import tilewright
from tilewright._parameters import Weights
from tilewright.testing.invocation import Invocation
from tilewright.testing.problem import is_fp8

SCALE_BLOCK, SMALL_SCALE_BLOCK = 128, 32


@dataclass(frozen=True)
class Product(Invocation):
    """A dense or batched GEMM, or with `offsets` a grouped one."""

    a: torch.Tensor
    b: Weights
    offsets: torch.Tensor | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return tilewright.gemm if self.offsets is None else tilewright.grouped_gemm

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional ones."""
        return (self.a, self.b) if self.offsets is None else (self.a, self.b, self.offsets)

    @property
    def columns(self) -> int:
        """N. Packed weights are [N, K]."""
        return self.b.shape[-1 if isinstance(self.b, torch.Tensor) else -2]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        batch = self.b.shape[:-2] if self.offsets is None else ()
        columns = self.columns // (2 if self.options.get("gated") else 1)
        return (*(self.a.shape[:-2] or batch), self.a.shape[-2], columns)

    @property
    def out_dtype(self) -> torch.dtype:
        """The type of the output."""
        usual = {torch.int8: torch.int32}.get(self.a.dtype, self.a.dtype)
        return self.options.get("out_dtype") or (torch.bfloat16 if is_fp8(usual) else usual)

    @property
    def multiplications(self) -> int:
        """The most that the call needs."""
        return torch.Size(self.out_shape[:-1]).numel() * self.b.shape[-2:].numel()

    def groups(self) -> list[range]:
        """The rows of each group as the offsets are now, which waits for the device."""
        assert self.offsets is not None
        return [range(*ends) for ends in pairwise([0, *self.offsets.tolist()])]

    def __str__(self) -> str:
        """One line that holds what is needed to understand a failure."""
        if self.offsets is None:
            return super().__str__()
        ends = ",".join(map(str, self.offsets[:12].tolist()))
        return f"{super().__str__()} offsets={ends}{',...' * (len(self.offsets) > 12)}"


@dataclass(frozen=True)
class ExpertLayer(Invocation):
    """A call to `moe`."""

    x: torch.Tensor
    w_gate_up: Weights
    w_down: Weights
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return tilewright.moe

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional ones."""
        return self.x, self.w_gate_up, self.w_down, self.expert_ids, self.expert_weights

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        return tuple(self.x.shape)

    @property
    def out_dtype(self) -> torch.dtype:
        """The type of the output."""
        return self.x.dtype

    @property
    def multiplications(self) -> int:
        """The most that the call needs."""
        return 3 * self.expert_ids.numel() * self.w_down.shape[1:].numel()


@dataclass(frozen=True)
class RoutedLayer(Invocation):
    """A call to `routed_moe`, which has `top_k` among its options."""

    x: torch.Tensor
    logits: torch.Tensor
    w_gate_up: Weights
    w_down: Weights
    options: dict[str, Any]

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return tilewright.routed_moe

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional ones."""
        return self.x, self.logits, self.w_gate_up, self.w_down

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        return tuple(self.x.shape)

    @property
    def out_dtype(self) -> torch.dtype:
        """The type of the output."""
        return self.x.dtype

    @property
    def multiplications(self) -> int:
        """The most that the call needs."""
        top_k: int = self.options["top_k"]
        return 3 * len(self.x) * top_k * self.w_down.shape[1:].numel()


AnyProduct = Product | ExpertLayer | RoutedLayer
