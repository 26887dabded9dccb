"""The releases of vLLM that the plugin knows, and what differs between them."""

from typing import Any

import vllm
from torch import nn
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

KNOWN = ("0.26", "0.36")
RELEASE = ".".join(vllm.__version__.split(".")[:2])


class CacheLayout:
    """A layer's cache is [pages, Hkv, page, 2D]. 0.26 asks the backend, and 0.36 just does that."""

    if hasattr(TritonAttentionBackend, "get_kv_cache_shape"):
        get_kv_cache_shape = staticmethod(TritonAttentionBackend.get_kv_cache_shape)
        get_kv_cache_stride_order = staticmethod(TritonAttentionBackend.get_kv_cache_stride_order)


class SparseCacheLayout:
    """Likewise, a sparse layer's cache is [pages, page, a key's dims or bytes]."""

    if hasattr(TritonAttentionBackend, "get_kv_cache_shape"):

        @staticmethod
        def get_kv_cache_shape(
            pages: int, page: int, heads: int, dims: int, cache_dtype_str: str = "auto"
        ) -> tuple[int, ...]:
            return pages, page, 656 if cache_dtype_str == "fp8_ds_mla" else dims


def tokens_per_key(spec: Any) -> int:
    """Of a sparse layer's cache. DeepSeek V4 compresses 4 or 128 tokens into one key."""
    return int(spec.compress_ratio if RELEASE == "0.26" else spec.tokens_per_state)


def withdraw_quantized_input(linear: nn.Module) -> None:
    """Tells the layers before this one not to quantise its input for it."""
    vars(linear).pop("input_quant_key" if RELEASE == "0.26" else "_input_quant_key", None)


def shards_sequences(config: Any) -> bool:
    """Whether a compile pass of 0.26 will deal tokens out among the ranks, around each norm."""
    return bool(getattr(config.compilation_config.pass_config, "enable_sp", False))


def returns_routed_experts(config: Any) -> bool:
    owner = config.model_config if RELEASE == "0.26" else config.aux_output_config
    return bool(owner.enable_return_routed_experts)


def prefill_chunk(metadata: Any, chunk_idx: int | None = None, chunk: Any = None) -> Any:
    """The boundaries of the queries and of the keys, in a chunk of an MLA prefill's context."""
    if chunk is None:
        return metadata.query_start_loc, metadata.chunked_context.cu_seq_lens[chunk_idx]
    return chunk.query_start_loc, chunk.cu_seq_lens


def scheme_name(method: Any) -> str:
    """One name for the classes that hold the same tensors in either release."""
    name = type(method).__name__
    if name == "ModelOptLinearMethod":  # 0.36 has one class for all of ModelOpt's formats.
        plain = type(method.fmt).__name__ in ("FormatScheme", "_DropInputScale")
        is_nvfp4 = plain and type(method.wkey).__name__ == "KNvfp4Static"
        return "ModelOptNvFp4LinearMethod" if is_nvfp4 else name
    return {
        "ModelOptNvFp4W4A16LinearMethod": "ModelOptNvFp4LinearMethod",  # 0.26
        "CompressedTensorsWNA16MarlinMoEMethod": "CompressedTensorsWNA16MoEMethod",  # 0.26
        "PackedMxfp4MoEMethod": "CompressedTensorsW4A4Mxfp4MoEMethod",  # 0.36
    }.get(name, name)


def is_plain_when_quantized(linear: nn.Module) -> bool:
    """Whether the layer's own kernel is only for 16-bit weights."""
    return type(linear).__name__ == "DeepSeekV2FusedQkvAProjLinear"


def has_activation_order(scheme: Any) -> bool:
    """Of a layer of compressed-tensors' integers. 0.36 refuses such a checkpoint."""
    return bool(getattr(scheme, "has_g_idx", False) or getattr(scheme, "actorder", "") == "group")


def has_transposed_experts(layer: nn.Module) -> bool:
    """0.26 transposes compressed-tensors' integers as it loads them, for most of its kernels."""
    return getattr(getattr(layer, "w13_weight_packed", None), "is_transposed", False)


def qualified_name(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _vllm(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"vllm.model_executor.models.{module}.{name}" for name in names)


def _family(module: str, name: str) -> tuple[str, ...]:
    return _vllm(module, *(name + part for part in ("Model", "DecoderLayer", "Attention")))


def _transformers_family(module: str, name: str) -> tuple[str, ...]:
    parts = ("Model", "DecoderLayer", "Attention")
    return tuple(f"transformers.models.{module}.modeling_{module}.{name}{part}" for part in parts)


# The classes of a stack, its layers and their attention, whose forward passes `_decoder` restates.
VLLM_FAMILIES = {
    _family("llama", "Llama"),
    _family("mistral", "Mistral"),
    _family("qwen2", "Qwen2"),
    _family("qwen3", "Qwen3"),
    _family("qwen3_moe", "Qwen3Moe"),
}
GATED_MLPS = {
    *_vllm("llama", "LlamaMLP"),
    *_vllm("mistral", "MistralMLP"),
    *_vllm("qwen2", "Qwen2MLP"),
    *_vllm("qwen3", "Qwen3MLP"),
    *_vllm("qwen3_moe", "Qwen3MoeMLP"),
}
(EXPERT_BLOCK,) = _vllm("qwen3_moe", "Qwen3MoeSparseMoeBlock")

# The indexers that score as `index_top_k` does, and DeepSeek V4's attention over packed caches.
INDEXERS = {
    *_vllm("deepseek_v2", "Indexer"),
    "vllm.models.deepseek_v32.attention.DeepseekV32Indexer",  # 0.36
    "vllm.models.deepseek_v4.attention.DeepseekV4Indexer",
    "vllm.models.deepseek_v4.cpu.cpu_sparse.DeepseekV4CPUIndexer",  # 0.36
}
COMPRESSED_LAYERS = {
    "vllm.models.deepseek_v4.nvidia.flashmla.DeepseekV4FlashMLAAttention",
    "vllm.models.deepseek_v4.cpu.cpu_sparse.DeepseekV4CPUAttention",  # 0.36
}

# 0.36 serves Llama and Qwen2 from transformers' classes, with its own layers put into them.
TRANSFORMERS_FAMILIES: set[tuple[str, ...]] = set()
if RELEASE == "0.36":
    for _module, _name in (("llama", "Llama"), ("qwen2", "Qwen2")):
        TRANSFORMERS_FAMILIES.add(_transformers_family(_module, _name))
        GATED_MLPS.add(f"transformers.models.{_module}.modeling_{_module}.{_name}MLP")
