"""Multi-head latent attention. vLLM splits each step into decodes and prefills, and projects."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import tilewright as tw
from tilewright.integrations._arguments import refuse
from tilewright.integrations.vllm_plugin._attention import FLOAT8_CACHES, Limits
from tilewright.integrations.vllm_plugin._versions import prefill_chunk


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = QueryLenSupport.VARLEN


class LatentImpl(MLACommonImpl):
    """Decodes attend to the cache as to one KV head, whose values are its keys' first dims."""

    supports_dcp = False
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        unusual = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")
        refuse(**{name: arguments.get(name) is not None for name in unusual})
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.vllm_config = get_current_vllm_config()
        self._float8 = FLOAT8_CACHES.get(self.kv_cache_dtype)

    def _as_one_head(self, cache: Tensor, scale: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        if self._float8:
            return cache.view(self._float8).unsqueeze(2), {"k_scale": scale, "v_scale": scale}
        return cache.unsqueeze(2), {}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        cache, scales = self._as_one_head(kv_cache, None if skip_scale else k_scale)
        slots, rank = slot_mapping.flatten()[: len(k_pe)], self.kv_lora_rank
        latent, turned = (
            part[: len(slots)].view(len(slots), 1, -1) for part in (kv_c_normed, k_pe)
        )
        tw.write_kv_cache(latent, turned, cache[..., :rank], cache[..., rank:], slots, **scales)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        cache, scales = self._as_one_head(kv_c_and_k_pe_cache, layer._k_scale)
        decode = attn_metadata.decode  # Decodes come first in a step.
        out = tw.paged_attention(
            q if isinstance(q, Tensor) else torch.cat(q, dim=-1),
            cache,
            cache[..., : self.kv_lora_rank],
            attn_metadata.query_start_loc[: len(decode.seq_lens) + 1],
            decode.seq_lens,
            decode.block_table,
            scale=self.scale,
            **scales,
        )
        return out, None


class Prefill(MLAPrefillBackend):
    """Attention over keys and values that vLLM has expanded from their latents."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def replacing(cls, stock: Any) -> "Prefill":
        sizes = ("num_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return cls(**{name: getattr(stock, name) for name in (*sizes, "scale", "vllm_config")})

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        refuse(output_scale=output_scale is not None)
        starts = self._prefill_metadata.query_start_loc
        options: dict[str, Any] = {"scale": self.scale, "return_lse": return_softmax_lse}
        return tw.varlen_attention(q, k, v, starts, starts, causal=True, out=out, **options)

    def run_prefill_context_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **which: Any
    ) -> Any:
        starts = prefill_chunk(self._prefill_metadata, **which)
        return tw.varlen_attention(q, k, v, *starts, scale=self.scale, out=out, return_lse=True)


class LatentBackend(Limits, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder
