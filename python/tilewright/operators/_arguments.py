"""The arguments of a plain call, as a value. Each field means what it does in that call.

Making one checks nothing, so that `explain` can say what is wrong with it.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright import _attention, _products
from tilewright._parameters import Kind, check

Scale = float | Tensor


@dataclass(eq=False)
class Arguments:
    """What every operation's arguments offer."""

    call: ClassVar[Callable[..., Any]]

    def keywords(self) -> dict[str, Any]:
        """Those of `call`. Raises ValueError for a request that it has no way to express."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(eq=False)
class _ProductArguments(Arguments):
    A: Tensor
    B: Tensor
    out: Tensor
    accumulator_type: torch.dtype
    _: KW_ONLY
    bias: Tensor | None = None
    a_scale: Scale | None = None
    b_scale: Scale | None = None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        a, b, asked = keywords.pop("A"), keywords.pop("B"), keywords.pop("accumulator_type")
        needed = torch.int32 if isinstance(a, Tensor) and a.dtype == torch.int8 else torch.float32
        if asked is not needed:
            check("accumulator_type", Kind.DTYPE, asked)
            raise ValueError(f"accumulator_type is {asked}, but must be {needed}, given A's dtype")
        return {"a": a, "b": b, **keywords}


@dataclass(eq=False, kw_only=True)
class GemmArguments(_ProductArguments):
    """For `gemm`: A is [M, K] or [L, M, K], and B is [K, N] or [L, K, N]."""

    call = staticmethod(_products.gemm)

    c: Tensor | None = None
    alpha: float = 1.0
    beta: float | None = None
    activation: str | None = None


@dataclass(eq=False)
class GroupedGemmArguments(_ProductArguments):
    """For `grouped_gemm`: A is [T, K] or [1, T, K], B is [G, K, N], and there are G offsets."""

    call = staticmethod(_products.grouped_gemm)

    offsets: Tensor


@dataclass(eq=False)
class MoeArguments(Arguments):
    """For `moe`. An operator runs both of its products."""

    call = staticmethod(_products.moe)

    x: Tensor
    w_gate_up: Tensor
    w_down: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    out: Tensor | None = None
    _: KW_ONLY
    activation: str | None = "silu"
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    interleaved: bool = False
    limit: float | None = None
    silu_alpha: float = 1.0
    up_offset: float = 0.0


@dataclass(eq=False, kw_only=True)
class _AttentionOptions(Arguments):
    causal: bool = False
    scale: float | None = None
    window: tuple[int, int] | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    batch_invariant: bool = False
    return_lse: bool = False


@dataclass(eq=False)
class AttentionArguments(_AttentionOptions):
    """For `attention`."""

    call = staticmethod(_attention.attention)

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None = None
    _: KW_ONLY
    mask: Tensor | None = None


@dataclass(eq=False)
class VarlenAttentionArguments(_AttentionOptions):
    """For `varlen_attention`."""

    call = staticmethod(_attention.varlen_attention)

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    out: Tensor | None = None


@dataclass(eq=False)
class PagedAttentionArguments(_AttentionOptions):
    """For `paged_attention`."""

    call = staticmethod(_attention.paged_attention)

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    kv_lens: Tensor
    block_table: Tensor
    out: Tensor | None = None
    _: KW_ONLY
    causal: bool = True
    q_scale: Scale | None = None
    k_scale: Scale | None = None
    v_scale: Scale | None = None
    out_scale: Scale | None = None
