"""DeepSeek V3.2's attention: absorbed MLA over the indexer's picks, in prefill and in decode."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError, refuse
from tilewright.integrations.vllm_plugin import _indexer
from tilewright.integrations.vllm_plugin._attention import Limits
from tilewright.integrations.vllm_plugin._sparse_steps import SparseBuilder, SparseStep
from tilewright.integrations.vllm_plugin._versions import SparseCacheLayout

PACKED = "fp8_ds_mla"
"""vLLM's name for the layouts that we call "v3.2" and "v4"."""


class SparseImpl(MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_dcp = False
    supports_pcp = False

    def __init__(self, indexer: Any, topk_indices_buffer: Tensor, **given: Any) -> None:
        unusual = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")
        refuse(**{name: given.get(name) is not None for name in unusual})
        if indexer is not None and (reason := _indexer.refusal(indexer)):
            raise UnsupportedError(f"tilewright's sparse attention does not take {reason}")
        self.num_heads, self.head_size = given["num_heads"], given["head_size"]
        self.scale, self.kv_lora_rank = float(given["scale"]), given["kv_lora_rank"]
        self.kv_cache_dtype = given["kv_cache_dtype"]
        self.indexer, self.topk_indices_buffer = indexer, topk_indices_buffer
        self.vllm_config = get_current_vllm_config()
        self._layout = "v3.2" if self.kv_cache_dtype == PACKED else None

    def record_logical_topk_ready(self) -> None:
        """The picks are made on the stream that reads them."""

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Any, *_: Any
    ) -> None:
        if kv_cache.numel() == 0 or slot_mapping is None:
            return
        slots = slot_mapping.flatten()[: len(k_pe)]
        keys = torch.cat((kv_c_normed, k_pe.flatten(1)), dim=1)[: len(slots)]
        tw.write_sparse_cache(keys, kv_cache.unsqueeze(2), slots, layout=self._layout)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[Tensor, None]:
        # A layer with no indexer reads the picks of an earlier one.
        step, picks = attn_metadata, (self.indexer or self).topk_indices_buffer
        out = tw.sparse_attention(
            q if isinstance(q, Tensor) else torch.cat(q, dim=-1),
            kv_c_and_k_pe_cache.unsqueeze(2),
            step.slots(picks[: step.num_actual_tokens]),
            layout=self._layout,
            value_dim=self.kv_lora_rank,
            lengths=step.picked,
            scale=self.scale,
        )
        return out, None


class SparseBackend(Limits, SparseCacheLayout, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", PACKED]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        return [64]  # The indexer's cache has the same pages, and vLLM gives that no other size.

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
