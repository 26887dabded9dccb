"""What the dense and the paged suite share: heads and types, the peers, and the check."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.bench.suite import Case, Contender, Shape
from tilewright.testing import Expectation, Problem, Sample, Spec

# On the CPU, torch's flash back end is the one that it picks by default.
_TORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "torch": SDPBackend.FLASH_ATTENTION,
}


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
    scale: float | None = None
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

    def options(self) -> dict[str, Any]:
        window = None if self.window is None else (self.window, -1)
        options = {"window": window, "softcap": self.softcap, "scale": self.scale}
        return {"causal": self.causal} | {k: v for k, v in options.items() if v is not None}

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

    def keys_read(self, q_len: int, kv_len: int) -> int:
        return kv_len if self.window is None else min(kv_len, q_len + self.window)


def _triangle(count: int) -> int:
    return count * (count + 1) // 2 if count > 0 else 0


@cache
def flash_attention_3() -> Any:
    """Its module, or None if it is not installed."""
    try:
        return importlib.import_module("flash_attn_interface")
    except ImportError:
        return None


def by_sdpa(name: str, shape: AttentionShape, inputs: Sequence[Sequence[Tensor]]) -> Contender:
    """One back end of torch's public call, on sets of q, k and v."""
    (_, heads, q_len, _), (_, kv_heads, kv_len, _) = (tensor.shape for tensor in inputs[0][:2])
    causal = shape.causal and q_len > 1  # A lone query sees every key.
    if shape.softcap or (shape.window and shape.window < kv_len - 1):
        return Contender(name, [], refusal="torch has no window or softcap")
    if causal and q_len != kv_len:
        return Contender(name, [], refusal="torch aligns a causal mask with the first key")
    options: dict[str, Any] = {"scale": shape.scale, "enable_gqa": heads != kv_heads}
    calls = [
        partial(scaled_dot_product_attention, q, k, v, is_causal=causal, **options)
        for q, k, v in inputs
    ]
    return Contender(name, calls, context=partial(sdpa_kernel, _TORCH_BACKENDS[name]))


def by_flash_attention_2(shape: AttentionShape, *arguments: Tensor | int | None) -> Tensor:
    """torch's own operator for it, which has windows and aligns masks with the last key.

    The arguments are q, k and v with heads after rows, the starts of packed queries and of packed
    keys or else None, and the longest of each.
    """
    out: Tensor = torch.ops.aten._flash_attention_forward.default(
        *arguments,
        dropout_p=0.0,
        is_causal=shape.causal,
        return_debug_mask=False,
        scale=shape.scale,
        window_size_left=shape.window,
    )[0]
    return out


def case_of(problem: Problem, contenders: Sequence[Contender]) -> Case:
    """Checks a sample against fp64, and that the whole output is finite."""
    expectation = cache(lambda: Expectation(problem, Sample.spread(problem)))

    def fault(contender: Contender, out: torch.Tensor) -> str | None:
        wrong = expectation().fault(out, strict=contender.operator is not None)
        return wrong or (None if out.isfinite().all() else "out holds NaN or infinity")

    return Case(contenders, fault)
