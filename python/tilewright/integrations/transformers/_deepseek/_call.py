"""One call of a sparse attention layer, if it asks for nothing that the sparse kernels lack."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from tilewright.integrations._arguments import FLOATS
from tilewright.integrations.transformers._keywords import HARMLESS
from tilewright.integrations.transformers._marks import marks_for

_RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
HAS_COUNTS = _RELEASE >= (5, 27)
"""Indexers and compressors get running counts of real tokens, and their caches skip padding."""
IS_KNOWN_RELEASE = HAS_COUNTS or _RELEASE == (5, 17)

_CACHE_NAMES = ("cache", "past_key_values")
_NAMED = ("hidden_states", "position_embeddings", "attention_mask", *_CACHE_NAMES)


class Call(NamedTuple):
    x: Tensor  # [B,S,hidden]
    angles: Any
    mask: Any
    positions: Any
    cache: Any


def cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)


def read_call(layer: Any, inputs: dict[str, Any]) -> Call | None:
    x = inputs["hidden_states"]
    if layer.config._attn_implementation != "tilewright" or x.dtype not in FLOATS:
        return None
    if layer.training and layer.attention_dropout:
        return None
    for name, value in inputs.items():
        if value is not None and value is not False and name not in _NAMED and name not in HARMLESS:
            return None
    marks = marks_for(layer.config)
    if marks is not None and any(bounds is not None for bounds in marks.bounds):
        return None
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    return Call(x, inputs["position_embeddings"], mask, positions, cache_in(inputs))


def is_untouched(part: Any, *kinds: type) -> bool:
    """Whether nothing would miss a call of this module, whose work we do in its place."""
    hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__
    return type(part) in kinds and not hooked


def real_tokens_seen(counts: Tensor, queries: int) -> Tensor:
    """[B,S], from running counts that end with the queries' own. Padding sees none."""
    own, before = counts[:, -queries:], counts[:, -queries - 1 : -1]
    return torch.where(own > before, own, 0)
