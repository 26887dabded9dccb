"""vLLM has one slot for a plugin's backend, so `Backend` is whichever suits the model in hand."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none

from tilewright.integrations.vllm_plugin._report import logger
from tilewright.integrations.vllm_plugin._versions import KNOWN, RELEASE


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return _select(get_current_vllm_config_or_none())
    except ImportError as error:  # vLLM would report its type, and not its cause.
        message = f"tilewright's plugin, which knows vLLM {' and '.join(KNOWN)}, cannot load"
        raise RuntimeError(f"{message} in {RELEASE}: {error}") from error


def prepare(config: Any) -> None:
    """Runs in a worker that has the flag, before it builds its model."""
    if _is_sparse(config):
        from tilewright.integrations.vllm_plugin import _loading, _sparse_mla

        _loading.install_hook()
        # vLLM does this for FlashMLA's backend, which it knows by name. V4 does it for itself.
        has_latents = hasattr(config.model_config.hf_text_config, "kv_lora_rank")
        if has_latents and config.cache_config.cache_dtype in ("fp8", "fp8_e4m3"):
            config.cache_config.cache_dtype = _sparse_mla.PACKED


def _is_sparse(config: Any) -> bool:
    model = None if config is None else config.model_config
    return model is not None and model.use_mla and hasattr(model.hf_text_config, "index_topk")


def _select(config: Any) -> Any:
    from tilewright.integrations.vllm_plugin import _loading

    _loading.install_hook()
    if _is_sparse(config):
        from tilewright.integrations.vllm_plugin._sparse_mla import SparseBackend

        return SparseBackend
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from tilewright.integrations.vllm_plugin._mla import LatentBackend

        return LatentBackend
    if config is not None and envs.VLLM_BATCH_INVARIANT and _cuts_requests(config):
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

        logger.warning_once(
            "tilewright runs nothing: under VLLM_BATCH_INVARIANT, its attention needs "
            "--no-enable-chunked-prefill, --no-enable-prefix-caching and no speculative decoding. "
            "vLLM's TRITON_ATTN takes its place."
        )
        return TritonAttentionBackend
    from tilewright.integrations.vllm_plugin._attention import PagedBackend

    return PagedBackend


def _cuts_requests(config: Any) -> bool:
    """Whether other requests can decide which of a request's tokens share a step.

    Our bits do not depend on a request's neighbours, but they do on its own number of queries.
    """
    return bool(
        config.scheduler_config.enable_chunked_prefill
        or config.cache_config.enable_prefix_caching
        or config.speculative_config
    )
