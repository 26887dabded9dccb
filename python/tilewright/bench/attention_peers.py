"""How the dense and the paged suite call other libraries' attention."""

import importlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.bench.attention_common import AttentionShape
from tilewright.bench.suite import Contender

# On the CPU, torch's flash back end is the one that it picks by default.
_TORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "torch": SDPBackend.FLASH_ATTENTION,
}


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
