"""Each operation as the compiled library sees it: its inputs, in order, and its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._autocast import Policy, follow, lower, promote
from tilewright._native import library
from tilewright._outputs import new_lse, new_output, new_product, new_scale
from tilewright._parameters import REAL_DEVICES, Kind, check

Inputs = tuple[Any, ...]
Outputs = tuple[Tensor | None, Tensor | None]
"""`out`, and then the LSE or the scales."""


@dataclass(frozen=True)
class Call:
    name: str
    parameters: dict[str, Kind]
    """The inputs, in the order in which src/python/reader.cpp reads them."""
    new_outputs: Callable[[Inputs], Outputs]
    autocast: Policy
    direct: Callable[[Inputs, Tensor | None, bool, str | None], Any]
    """The whole call, given `out`, `return_lse` and `backend`. If torch's dispatcher is needed, or
    an argument is of a wrong kind, it does nothing and returns NotImplemented."""
    run: Callable[[Inputs, Tensor | None, Tensor | None, str | None], None]
    """Fills the given outputs, whatever autograd or a tracer may think."""
    list_operators: Callable[..., Any]
    explain: Callable[..., Any]
    workspace_size: Callable[..., Any]
    """The questions of include/tilewright/operators.h, which _discovery.py puts."""

    def check(
        self, inputs: Inputs, out: Any, backend: Any, devices: tuple[str, ...] = REAL_DEVICES
    ) -> None:
        """Raises if any argument is of a kind that the library cannot be given."""
        for (name, kind), value in zip(self.parameters.items(), inputs, strict=True):
            check(name, kind, value, devices)
            if name in _SHAPING and value.dim() == 0:
                raise ValueError(f"{name} has no dimensions, but needs 3 or 4") from None
        check("out", Kind.OPTIONAL_TENSOR, out, devices)
        check("backend", Kind.NAME, backend)


# The arguments that outputs take their shape from, before C++ has seen them.
_SHAPING = ("q", "v", "v_cache")


def _describe(
    name: str,
    tensors: str,
    new_outputs: Callable[[Inputs], Outputs],
    autocast: Policy,
    **others: Kind,
) -> Call:
    functions = library.operations()[name]
    parameters = dict.fromkeys(tensors.split(), Kind.TENSOR) | others
    return Call(name, parameters, new_outputs, autocast, **functions)


def _attention_outputs(inputs: Inputs) -> Outputs:
    return new_output(inputs[0], inputs[2]), new_lse(inputs[0])


def _merge_outputs(inputs: Inputs) -> Outputs:
    return torch.empty_like(inputs[0]), torch.empty_like(inputs[1])


_OPTIONS = {
    "causal": Kind.FLAG,
    "scale": Kind.NUMBER,
    "window": Kind.WINDOW,
    "softcap": Kind.NUMBER,
    "sinks": Kind.OPTIONAL_TENSOR,
    "alibi_slopes": Kind.OPTIONAL_TENSOR,
    "batch_invariant": Kind.FLAG,
}

ATTENTION = _describe(
    "attention", "q k v", _attention_outputs, lower(0, 1, 2), mask=Kind.OPTIONAL_TENSOR, **_OPTIONS
)
VARLEN_ATTENTION = _describe(
    "varlen_attention",
    "q k v cu_seqlens_q cu_seqlens_k",
    _attention_outputs,
    lower(0, 1, 2),
    **_OPTIONS,
)
PAGED_ATTENTION = _describe(
    "paged_attention",
    "q k_cache v_cache cu_seqlens_q kv_lens block_table",
    _attention_outputs,
    follow(0, cache=1),
    q_scale=Kind.SCALE,
    k_scale=Kind.SCALE,
    v_scale=Kind.SCALE,
    out_scale=Kind.SCALE,
    **_OPTIONS,
)
WRITE_KV_CACHE = _describe(
    "write_kv_cache",
    "k v",
    lambda _: (None, None),
    promote(0, 1),
    k_cache=Kind.WRITTEN_TENSOR,
    v_cache=Kind.WRITTEN_TENSOR,
    slots=Kind.TENSOR,
    k_scale=Kind.SCALE,
    v_scale=Kind.SCALE,
)
MERGE_ATTENTION = _describe(
    "merge_attention", "out_a lse_a out_b lse_b", _merge_outputs, promote(0, 2)
)


def _gemm_outputs(inputs: Inputs) -> Outputs:
    return new_product(inputs[0], inputs[1], inputs[-1], grouped=False), None


def _grouped_gemm_outputs(inputs: Inputs) -> Outputs:
    return new_product(inputs[0], inputs[1], inputs[-1], grouped=True), None


def _moe_outputs(inputs: Inputs) -> Outputs:
    return torch.empty_like(inputs[0], dtype=inputs[-1]), None


def _quantize_outputs(inputs: Inputs) -> Outputs:
    x, block, dtype = inputs
    return torch.empty_like(x, dtype=dtype), new_scale(x, block)


_PRODUCT = {"a_scale": Kind.SCALE, "b_scale": Kind.SCALE, "out_dtype": Kind.OPTIONAL_DTYPE}

GEMM = _describe(
    "gemm",
    "a b",
    _gemm_outputs,
    lower(0, 1),
    bias=Kind.OPTIONAL_TENSOR,
    c=Kind.OPTIONAL_TENSOR,
    alpha=Kind.REQUIRED_NUMBER,
    beta=Kind.REQUIRED_NUMBER,
    activation=Kind.NAME,
    **_PRODUCT,
)
GROUPED_GEMM = _describe(
    "grouped_gemm",
    "a b offsets",
    _grouped_gemm_outputs,
    lower(0, 1),
    bias=Kind.OPTIONAL_TENSOR,
    **_PRODUCT,
)
MOE = _describe(
    "moe",
    "x w_gate_up w_down expert_ids expert_weights",
    _moe_outputs,
    lower(0, 1, 2),
    gate_up_bias=Kind.OPTIONAL_TENSOR,
    down_bias=Kind.OPTIONAL_TENSOR,
    gate_up_scale=Kind.OPTIONAL_TENSOR,
    down_scale=Kind.OPTIONAL_TENSOR,
    activation=Kind.NAME,
    interleaved=Kind.FLAG,
    limit=Kind.NUMBER,
    silu_alpha=Kind.REQUIRED_NUMBER,
    up_offset=Kind.REQUIRED_NUMBER,
    out_dtype=Kind.OPTIONAL_DTYPE,
)
QUANTIZE = _describe(
    "quantize", "x", _quantize_outputs, lower(), block=Kind.BLOCK, dtype=Kind.DTYPE
)
