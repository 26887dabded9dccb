"""Gives a model's layers our kernels as vLLM loads it, if its attention is ours.

vLLM's registries swap a class for every model, flag or no flag, and a model has built some layers
before it asks for attention. So this wraps the loader's last step instead, which sees the whole
model with its weights still as the checkpoint has them.
"""

import functools
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import base_loader
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import tilewright as tw
from tilewright.integrations.vllm_plugin import (
    _compressed,
    _decoder,
    _experts,
    _forms,
    _indexer,
    _linear,
    _norms,
    _rope,
)
from tilewright.integrations.vllm_plugin._attention import PagedImpl
from tilewright.integrations.vllm_plugin._mla import LatentImpl, Prefill
from tilewright.integrations.vllm_plugin._report import Report, logger
from tilewright.integrations.vllm_plugin._sparse_mla import SparseImpl
from tilewright.integrations.vllm_plugin._versions import KNOWN, RELEASE, shards_sequences

_IMPLS = (PagedImpl, LatentImpl, SparseImpl)
# Those kernels read other layers' weights, in the layouts that vLLM gives them.
_FUSED_BY_VLLM = "the model has fused kernels of its own"


@functools.cache
def install_hook() -> None:
    finish = base_loader.process_weights_after_loading

    @functools.wraps(finish)
    def adopt_and_finish(model: nn.Module, model_config: Any, *more: Any, **named: Any) -> Any:
        _adopt(model, model_config)
        return finish(model, model_config, *more, **named)

    base_loader.process_weights_after_loading = adopt_and_finish


def _adopt(model: nn.Module, model_config: Any) -> None:
    modules: list[Any] = list(model.modules())
    ours = [each for each in modules if isinstance(vars(each).get("impl"), _IMPLS)]
    if not ours:
        _adopt_compressed([each for each in modules if _compressed.is_layer(each)])
        return
    config, report = ours[0].impl.vllm_config, Report()
    for layer in ours:
        if isinstance(layer.impl, LatentImpl):
            layer.prefill_backend = Prefill.replacing(layer.prefill_backend)
            report.add("MLA")
        elif isinstance(layer.impl, SparseImpl):
            report.add("sparse attention")
            _adopt_indexer(layer, config, report)
        else:
            report.add("attention")

    if RELEASE not in KNOWN:
        report.add("all else", _unknown_release(), 0)
    elif envs.VLLM_BATCH_INVARIANT:  # Our GEMMs choose their order of sums by the number of rows.
        report.add("all else", "VLLM_BATCH_INVARIANT", 0)
    elif hasattr(ours[0], "_sparse_indexer_and_attn"):  # V3.2, as 0.36 builds it on a GPU.
        report.add("all else", _FUSED_BY_VLLM, 0)
    else:
        _adopt_layers(modules, config, model_config, report)
    logger.info("tilewright %s %s", tw.__version__, report)


def _unknown_release() -> str:
    return f"tilewright does not know vLLM {RELEASE}, only {' and '.join(KNOWN)}"


def _adopt_indexer(layer: Any, config: Any, report: Report) -> None:
    if layer.indexer is not None:
        _indexer.adopt(layer, config)
        report.add("indexer")


def _adopt_compressed(layers: list[Any]) -> None:
    """DeepSeek V4 builds the same attention under any backend, so only the flag tells."""
    config, slot = get_current_vllm_config_or_none(), AttentionBackendEnum.CUSTOM
    if not layers or config is None or config.attention_config.backend is not slot:
        return
    report = Report()
    reason = _compressed.refusal(layers, config) if RELEASE in KNOWN else _unknown_release()
    for layer in layers:
        report.add("sparse attention", reason)
        if reason is None:
            _compressed.adopt(layer)
            _adopt_indexer(layer, config, report)
    report.add("all else", _FUSED_BY_VLLM, 0)
    logger.info("tilewright %s %s", tw.__version__, report)


def _adopt_layers(modules: list[Any], config: Any, model_config: Any, report: Report) -> None:
    lora = "LoRA" if config.lora_config else None
    # That pass finds its places by vLLM's norms, and the runner counts on its having run.
    sharded = "sequence parallelism" if shards_sequences(config) else None
    linears = {each: _linear.adopt(each) for each in modules if isinstance(each, LinearBase)}
    for module in modules:
        if isinstance(module, _norms.KINDS):
            report.add("norm", sharded or _norms.adopt(module))
        elif isinstance(module, MoERunner):
            reason = lora or _experts.adopt(module)
            report.add(_with_form("experts", module.routed_experts), reason)
            report.add("routing", lora or _experts.adopt_router(module.router))

    fused: set[nn.Module] = set()
    for stack in modules:
        if layers := _decoder.layers_of(stack):
            reason = lora or _fusion_refusal(config, model_config) or _decoder.fuse(stack, config)
            report.add("unfused layer" if reason else "fused layer", reason, len(layers))
            fused.update(() if reason else stack.modules())

    for linear, reason in linears.items():
        narrow = isinstance(linear.quant_method, _linear.NarrowLinear)
        own = linear not in fused and not narrow and _linear.has_own_kernels(linear)
        report.add(_with_form("linear", linear), reason or (type(linear).__name__ if own else None))
    if model_config.runner_type != "pooling":
        _adopt_heads(modules, model_config, report)
    _adopt_ropes([each for each in modules if each not in fused], config, report)


def _with_form(kind: str, layer: Any) -> str:
    """Such as "int4 linear", if the layer is ours and quantised."""
    form = getattr(layer.quant_method, "form", _forms.PLAIN)
    return kind if form == _forms.PLAIN else f"{form} {kind}"


def _fusion_refusal(config: Any, model_config: Any) -> str | None:
    """`append_attention` stores by the block table, so it cannot skip a token as a slot of -1 does.

    vLLM needs that for an idle rank's made-up tokens, and for drafts past the longest length.
    """
    if config.parallel_config.data_parallel_size > 1:
        return "data parallelism"
    speculation = config.speculative_config
    if speculation is not None and model_config is not speculation.target_model_config:
        return "draft model"
    return None


def _adopt_heads(modules: list[Any], model_config: Any, report: Report) -> None:
    """A model with no head of its own multiplies by its embedding."""
    heads = [each for each in modules if isinstance(each, ParallelLMHead)]
    wider = "head_dtype" if model_config.head_dtype != model_config.dtype else None
    for head in heads or [each for each in modules if isinstance(each, VocabParallelEmbedding)][:1]:
        report.add("head", wider or _linear.adopt_head(head))


def _adopt_ropes(parents: list[Any], config: Any, report: Report) -> None:
    # A traced call that writes in place would cost copies of q and k.
    compiled = config.compilation_config.mode != CompilationMode.NONE
    for parent in parents:
        for name, rope in list(parent.named_children()):
            if not isinstance(rope, RotaryEmbeddingBase):
                continue
            if compiled or not _rope.is_table(rope):
                report.add("rope", "compiled" if compiled else type(rope).__name__)
            else:
                setattr(parent, name, _rope.on_our_kernel(rope))
                report.add("rope")
