"""A layer's `forward`, for steps that the decoder's own code drives.

The layer takes the mask, the cosines and the cache that it is given, so it can stand beside layers
that run their own code, and under any mask or cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations.transformers._accelerate._access import turned
from tilewright.integrations.transformers._accelerate._families import Family
from tilewright.integrations.transformers._accelerate._layer import Heads, Layer, read_layer
from tilewright.integrations.transformers._accelerate._plan import is_stock_layer
from tilewright.integrations.transformers._accelerate._rope import Rope, from_embeddings
from tilewright.integrations.transformers._accelerate._stock import CACHE, is_plain_input
from tilewright.integrations.transformers._attention import attention_forward

_FAMILY: ContextVar[Family | None] = ContextVar("tilewright_family", default=None)


@contextmanager
def layer_by_layer(family: Family | None) -> Iterator[None]:
    """Lets this family's layers use our kernels. Otherwise, a layer runs its own code."""
    token = _FAMILY.set(family)
    try:
        yield
    finally:
        _FAMILY.reset(token)


def forward(module: Any, /, *args: Any, tilewright_run: Any = None, **kwargs: Any) -> Any:
    if tilewright_run is not None:  # Part of a whole step, which comes this way for the hooks.
        (hidden,) = args
        return tilewright_run(hidden.flatten(0, 1)).view(hidden.shape)
    family = None if torch.compiler.is_compiling() else _FAMILY.get()
    if family is not None and len(args) == 1 and _is_plain(module, family, args[0]):
        layer = read_layer(module, family)
        if layer is not None and layer.takes(args[0]):
            return _run(layer, module.self_attn, args[0], **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _is_plain(module: Any, family: Family, hidden: Any) -> bool:
    rewritten = module._forward_pre_hooks_with_kwargs  # Such a hook may give cosines of any form.
    return is_stock_layer(module, family) and is_plain_input(hidden) and not rewritten


def _run(
    layer: Layer,
    attention: Any,
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_embeddings: tuple[Tensor, Tensor],
    **extras: Any,
) -> Tensor:
    batch, cache = hidden.shape[0], extras.pop(CACHE, None)
    for_cache = {"kwargs": dict(extras)} if CACHE == "cache" else {}
    if (implementation := attention.config._attn_implementation) != "tilewright":
        # eager and sdpa go by the mask alone, and sdpa leaves it out where it is simply causal.
        extras = {"is_causal": implementation == "sdpa"}

    def attend(heads: Heads, *qkv: Tensor) -> Tensor:
        table = from_embeddings(*position_embeddings, batch, heads.dim)
        rope = Rope(torch.arange(len(table), device=table.device), table)
        q, k, v = turned(rope, heads, batch, *qkv)
        if cache is not None:
            k, v = cache.update(k, v, layer.slot, **for_cache)
        extras.update(scaling=heads.scale, softcap=heads.softcap, s_aux=heads.sinks)
        out, _ = attention_forward(attention, q, k, v, attention_mask, **extras)
        return out.flatten(0, 1)

    return layer.run(hidden.flatten(0, 1), attend).view(hidden.shape)
