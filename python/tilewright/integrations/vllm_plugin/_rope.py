"""Rotary embeddings: as tables for `append_attention`, and standing alone on `rope`."""

import copy
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

import tilewright as tw


def is_table(rope: Any) -> bool:
    """Whether all it does is to turn each head by its position's row of `cos_sin_cache`."""
    return isinstance(rope, RotaryEmbedding) and all(
        getattr(type(rope), name) is getattr(RotaryEmbedding, name)
        for name in ("forward", "forward_native", "forward_cuda")
    )


def tabulate(rope: Any, positions: int, like: Tensor) -> Tensor | None:
    """The table of one of transformers' embeddings, unless its angles depend on the length."""
    if rope.rope_type not in ("default", "linear", "llama3", "yarn"):
        return None
    cos, sin = rope(like, torch.arange(positions, device=like.device)[None])
    pairs = cos.shape[2] // 2  # Each angle is there twice.
    return torch.cat((cos[0, :, :pairs], sin[0, :, :pairs]), dim=1)


def _turn(rope: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    """Like vLLM's own kernel, it works in place."""
    shape = (positions.numel(), -1, rope.head_size)
    keys = None if key is None else key.view(shape)
    table, interleaved = rope.cos_sin_cache, not rope.is_neox_style
    tw.rope(query.view(shape), keys, positions.flatten(), table, interleaved=interleaved)
    return query, key


def on_our_kernel(rope: Any) -> Any:
    """A copy, as vLLM shares the original among all the models in a process."""
    ours = copy.copy(rope)
    ours._forward_method = MethodType(_turn, ours)
    return ours
