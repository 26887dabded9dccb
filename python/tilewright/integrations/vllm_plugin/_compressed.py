"""DeepSeek V4's attention: a window and compressed keys in one call. vLLM fills both caches."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context

import tilewright as tw
from tilewright.integrations.vllm_plugin import _indexer
from tilewright.integrations.vllm_plugin._sparse_mla import PACKED
from tilewright.integrations.vllm_plugin._sparse_steps import SparseBuilder, SparseStep, adopt_cache
from tilewright.integrations.vllm_plugin._versions import COMPRESSED_LAYERS, qualified_name


class WindowBuilder(SparseBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        size = vllm_config.model_config.hf_text_config.sliding_window
        self._offsets = torch.arange(-size, 0, dtype=torch.int32, device=device)
        self._window = self._offsets.new_empty((len(self._tokens), size))

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseStep:
        step = super().build(common_prefix_len, common_attn_metadata)
        keys = (step.visible[:, None] + self._offsets).clamp_(min=-1)
        step.window = self._window[: len(keys)].copy_(step.slots(keys))
        return step


def is_layer(module: Any) -> bool:
    return hasattr(module, "swa_cache_layer") and hasattr(module, "forward_mqa")


def refusal(layers: list[Any], config: Any) -> str | None:
    """The reason that they all keep vLLM's kernels, if there is one."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "context parallelism"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT"
    if config.speculative_config is not None:  # Its drafters share these layers' steps.
        return "speculative decoding"
    for layer in layers:
        if qualified_name(layer) not in COMPRESSED_LAYERS:
            return type(layer).__name__
        if layer.kv_cache_dtype != PACKED:
            return f"a cache of {layer.kv_cache_dtype}"
        if getattr(layer, "max_image_tokens", 0):
            return "images"
        if layer.indexer is not None and (reason := _indexer.refusal(layer.indexer)):
            return reason
    return None


def adopt(layer: Any) -> None:
    layer.forward_mqa = MethodType(_attend, layer)
    adopt_cache(layer.swa_cache_layer, WindowBuilder)
    adopt_cache(layer)


def _attend(layer: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
    steps = get_forward_context().attn_metadata
    if steps is None:  # vLLM is measuring memory, and has no cache yet.
        output.zero_()
        return
    recent = layer.swa_cache_layer
    step = steps[recent.prefix]
    tokens, heads = step.num_actual_tokens, layer.n_local_heads  # vLLM pads both.
    tw.sparse_attention(
        q[:tokens, :heads],
        recent.kv_cache.unsqueeze(2),
        step.window,
        layout="v4",
        scale=layer.scale,
        sinks=layer.attn_sink.data[:heads],
        out=output[:tokens, :heads],
        **(_compressed_keys(layer, steps[layer.prefix]) if layer.compress_ratio > 1 else {}),
    )


def _compressed_keys(layer: Any, step: SparseStep) -> dict[str, Any]:
    """The indexer's picks, or in a layer with no indexer all that are visible."""
    if layer.indexer is not None:
        slots = step.slots(layer.topk_indices_buffer[: step.num_actual_tokens])
        lengths = step.picked
    else:
        rows = torch.arange(step.page, dtype=torch.int32, device=step.requests.device)
        every = torch.add(rows, step.table().unsqueeze(2), alpha=step.page).flatten(1)
        slots, lengths = every.index_select(0, step.requests), step.visible
    cache = layer.kv_cache.unsqueeze(2)
    return {"extra_cache": cache, "extra_indices": slots, "extra_lengths": lengths}
