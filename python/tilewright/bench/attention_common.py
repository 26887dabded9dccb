"""What the dense and the paged suite share: heads and types, and the check."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tilewright.bench.suite import Case, Contender, Shape
from tilewright.testing import Expectation, Problem, Sample, Spec

_FP8_SCALE = 0.75


@dataclass(frozen=True, kw_only=True)
class AttentionShape(Shape):
    heads: int
    kv_heads: int | None = None
    dim: int
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: int | None = None  # A query sees at most this many keys to its left.
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    scale: float | None = None
    scaled: bool = False  # Each fp8 operand has a scale, as a tensor.
    std: float = 1.0

    def __post_init__(self) -> None:
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.std < 0:
            raise ValueError(f"std is {self.std}, but cannot be negative")

    @property
    def width(self) -> int:
        """The columns of a key and of a value, together."""
        return self.dim + (self.value_dim or self.dim)

    def spec(self, device: torch.device, seed: int) -> Spec:
        return Spec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            dim=self.dim,
            value_dim=self.value_dim,
            dtype=self.dtype,
            device=device,
            deviation=self.std,
            seed=seed,
        )

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    def options(self, device: torch.device) -> dict[str, Any]:
        window = None if self.window is None else (self.window, -1)
        options: dict[str, Any] = {"window": window, "softcap": self.softcap, "scale": self.scale}
        if self.sinks:
            options["sinks"] = torch.linspace(-2, 6, self.heads, device=device)
        if self.alibi:
            slopes = torch.logspace(-8 / self.heads, -8, self.heads, base=2)
            options["alibi_slopes"] = slopes.to(device)
        for name, dtype in {"q": self.dtype, "k": self.kv_dtype, "v": self.kv_dtype}.items():
            if self.scaled and dtype.itemsize == 1:
                options[f"{name}_scale"] = torch.full((1,), _FP8_SCALE, device=device)
        return {"causal": self.causal} | {k: v for k, v in options.items() if v is not None}

    def peers_refusal(self) -> str | None:
        """Why no other library is timed on this row."""
        beyond_them = self.sinks or self.alibi or self.scaled
        return "peers are not timed with sinks, ALiBi or scales" if beyond_them else None

    def fa3_options(self) -> dict[str, Any]:
        return {
            "causal": self.causal,
            "window_size": (self.window or -1, -1),
            "softcap": self.softcap or 0.0,
            "softmax_scale": self.scale,
        }

    def request_flops(self, q_len: int, kv_len: int) -> float:
        """Two products for each key that a query sees."""
        pairs = _triangle(kv_len) - _triangle(kv_len - q_len) if self.causal else q_len * kv_len
        if self.window is not None:
            behind = kv_len - 1 - self.window  # The keys left of the last query's window.
            pairs -= _triangle(behind) - _triangle(behind - q_len)
        return 2.0 * pairs * self.heads * self.width

    def query_bytes(self) -> int:
        """Of one token's queries and its output, which is bf16 under fp8 queries."""
        out_bytes = (self.value_dim or self.dim) * max(self.dtype.itemsize, 2)
        return self.heads * (self.dim * self.dtype.itemsize + out_bytes)

    def keys_read(self, q_len: int, kv_len: int) -> int:
        return kv_len if self.window is None else min(kv_len, q_len + self.window)


def _triangle(count: int) -> int:
    return count * (count + 1) // 2 if count > 0 else 0


def case_of(problem: Problem, contenders: Sequence[Contender]) -> Case:
    return Case(contenders, cache(lambda: Expectation(problem, Sample.spread(problem))))
