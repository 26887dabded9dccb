"""The attention backend: vLLM's paged cache, on `write_kv_cache` and `paged_attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.vllm_plugin._versions import CacheLayout

FLOAT8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class Step:
    """A step's requests, under the names that vLLM's own metadata has for them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class StepBuilder(AttentionMetadataBuilder):
    """Our kernels plan on the device, so a step needs no work here and any step can be captured."""

    _cudagraph_support: ClassVar = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        given = common_attn_metadata
        if isinstance(given.causal, Tensor):
            raise UnsupportedError("tilewright needs all of a step's requests causal, or none")
        return Step(
            given.num_actual_tokens,
            given.max_query_len,
            given.query_start_loc,
            given.max_seq_len,
            given.seq_lens,
            given.block_table_tensor,
            given.slot_mapping,
            given.causal,
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """vLLM advances the lengths in place, and nothing here is derived from them."""


def _multiplies_float8() -> bool:
    """Only on Hopper do e4m3 queries run on fp8 tensor cores."""
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


class PagedImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None and sinks is not None:
            # vLLM's bias and ours differ by a constant in each row, which a sink would notice.
            raise UnsupportedError("tilewright does not take ALiBi together with sinks")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.attn_type, self.kv_cache_dtype = float(scale), attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        reach = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = (reach, reach)  # A causal mask hides the right side anyway.

        self.vllm_config = get_current_vllm_config()
        self._float8 = FLOAT8_CACHES.get(kv_cache_dtype)
        self._invariant = bool(envs.VLLM_BATCH_INVARIANT)
        # A drafter lengthens requests without telling the host.
        self._knows_lengths = not self._invariant and self.vllm_config.speculative_config is None
        # vLLM then rounds the queries of its own layers. Their output must be bf16.
        self.supports_quant_query_input = (
            self._float8 == torch.float8_e4m3fn
            and attn_type == AttentionType.DECODER
            and torch.get_default_dtype() == torch.bfloat16
            and _multiplies_float8()
        )

    @property
    def options(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "window": self.sliding_window if self.sliding_window[0] >= 0 else None,
            "softcap": self.logits_soft_cap or None,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "batch_invariant": self._invariant,
        }

    def scales(self, layer: Any) -> dict[str, Any]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self._float8 else {}

    def caches(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """From [pages, Hkv, page, 2D], two views [pages, page, Hkv, D]."""
        if self._float8:
            cache = cache.view(self._float8)
        keys, values = cache.transpose(1, 2).chunk(2, dim=3)
        return keys, values

    def table(self, cache: Tensor, step: Step) -> Tensor:
        """Kernels are chosen by its width, which only a graph must keep for later lengths."""
        width = None
        if self._knows_lengths and not (cache.is_cuda and torch.cuda.is_current_stream_capturing()):
            width = max(1, -(-step.max_seq_len // cache.shape[2]))
        return step.block_table[: step.seq_lens.shape[0], :width]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type == AttentionType.ENCODER_ONLY or kv_cache.numel() == 0:
            return
        tokens = min(slot_mapping.shape[0], key.shape[0])  # Either may be padded for a graph.
        new = key[:tokens], value[:tokens]
        tw.write_kv_cache(*new, *self.caches(kv_cache), slot_mapping[:tokens], **self.scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("tilewright does not quantise attention's output inside vLLM")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if self.attn_type == AttentionType.ENCODER_ONLY:
            starts = step.query_start_loc
            tw.varlen_attention(query, key, value, starts, starts, out=output, **self.options)
        else:
            options = self.options | self.scales(layer)
            requests = step.query_start_loc, step.seq_lens, self.table(kv_cache, step)
            options |= {"causal": step.causal, "out": output}
            if query.dtype == torch.float8_e4m3fn:
                options["q_scale"] = layer._q_scale
            tw.paged_attention(query, *self.caches(kv_cache), *requests, **options)
        return output


class Limits:
    """What both of our backends tell vLLM, which stops at start-up if a model needs more."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up in its enum.

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in FLOAT8_CACHES:
            return "an fp8 cache needs a 16-bit model" if dtype == torch.float32 else None
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that type"
        return None


class PagedBackend(Limits, CacheLayout, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FLOAT8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
