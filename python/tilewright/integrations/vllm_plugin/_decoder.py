"""Decoder layers as five fused calls, with no other kernel between them.

vLLM's layers hand on a pair, and leave its sum to the next norm. Ours add the residual in the
product that ends each half, so they hand on the sum alone, as vLLM's first layer receives it.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from tilewright.integrations.vllm_plugin import _linear, _norms, _operators, _rope, _versions
from tilewright.integrations.vllm_plugin._attention import PagedImpl
from tilewright.integrations.vllm_plugin._experts import Experts


def _after_norm(linear: Any, norm: Any, h: Tensor, gated: bool = False) -> Tensor:
    (form, weights), eps = linear.quant_method.weights(linear), norm.variance_epsilon
    return _operators.linear(h, form, weights, gated, linear.bias, None, norm.weight, eps)


def _onto_residual(linear: Any, x: Tensor, h: Tensor) -> Tensor:
    """The ranks' products are summed, so only the first rank adds the bias and the residual."""
    bias, residual = (linear.bias, h) if linear.tp_rank == 0 else (None, None)
    form, weights = linear.quant_method.weights(linear)
    out = _operators.linear(x, form, weights, False, bias, residual, None, 0.0)
    return tensor_model_parallel_all_reduce(out) if linear.tp_size > 1 else out


def _attention_half(layer: Any, h: Tensor, positions: Tensor) -> Tensor:
    block = layer.self_attn
    qkv = _after_norm(block.qkv_proj, layer.input_layernorm, h)
    out = h.new_empty((h.shape[0], block.attn.num_heads * block.attn.head_size))
    norms: tuple[Any, Any, float] = (None, None, 0.0)
    if layer.norms_heads:
        norms = (block.q_norm.weight, block.k_norm.weight, block.q_norm.variance_epsilon)
    rope = layer.cos_sin, layer.interleaved
    _operators.append_attention(qkv, positions, *rope, *norms, out, block.attn.layer_name)
    return _onto_residual(block.o_proj, out, h)


def _gated_half(mlp: Any, norm: Any, h: Tensor) -> Tensor:
    return _onto_residual(mlp.down_proj, _after_norm(mlp.gate_up_proj, norm, h, gated=True), h)


def _block_fp8_half(mlp: Any, norm: Any, h: Tensor) -> Tensor:
    first, last = mlp.gate_up_proj, mlp.down_proj
    (_, gate_up), (_, down) = (each.quant_method.weights(each) for each in (first, last))
    residual = h if last.tp_rank == 0 else None
    out = _operators.block_fp8_mlp(h, gate_up, down, residual, norm.weight, norm.variance_epsilon)
    return tensor_model_parallel_all_reduce(out) if last.tp_size > 1 else out


def _expert_half(mlp: Any, norm: Any, h: Tensor) -> Tensor:
    experts = mlp.experts.routed_experts
    form, gate_up, down = experts.quant_method.weights(experts)
    out = _operators.routed_experts(
        h,
        mlp.gate.weight,
        form,
        gate_up,
        down,
        experts.top_k,
        experts.renormalize,
        h if experts.moe_config.tp_rank == 0 else None,
        norm.weight,
        norm.variance_epsilon,
    )
    return tensor_model_parallel_all_reduce(out) if experts.moe_config.tp_size > 1 else out


def _any_half(mlp: Any, norm: Any, h: Tensor) -> Tensor:
    out: Tensor = h + mlp(norm(h))
    return out


def _layer(layer: Any, h: Tensor, positions: Tensor) -> Tensor:
    h = _attention_half(layer, h, positions)
    out: Tensor = layer.second_half(layer.mlp, layer.post_attention_layernorm, h)
    return out


def _vllm_layer(
    layer: Any, positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **_: Any
) -> tuple[Tensor, Tensor | None]:
    h = _layer(layer, hidden_states if residual is None else hidden_states + residual, positions)
    return h, torch.zeros_like(h) if layer.ends_stage else None  # The next stage expects a pair.


def _final_norm(norm: Any, h: Tensor, residual: None) -> tuple[Tensor, Tensor]:
    return _operators.rms_norm(h, norm.weight, norm.variance_epsilon, 0.0), h


def _transformers_layer(
    layer: Any, hidden_states: Tensor, *, position_ids: Tensor, **_: Any
) -> Any:
    return _layer(layer, hidden_states[0], position_ids[0])[None]


# Recognising the layers


def _name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def layers_of(stack: Any) -> list[Any]:
    """This rank's decoder layers, if the module is a stack of them."""
    layers = getattr(stack, "layers", None)
    if not isinstance(layers, nn.ModuleList):
        return []
    return [layer for layer in layers if hasattr(layer, "self_attn")]


def _norms_heads(block: Any) -> bool:
    return bool(getattr(block, "qk_norm", hasattr(block, "q_norm")))


def _has_our_products(block: Any, first: str, last: str) -> bool:
    """The first must leave its output in shards, and the last must sum them."""
    opening, closing = getattr(block, first, None), getattr(block, last, None)
    return (
        isinstance(opening, ColumnParallelLinear)
        and isinstance(closing, RowParallelLinear)
        and not opening.gather_output
        and closing.reduce_results
        and all(map(_linear.is_ours, (opening, closing)))
    )


def _refusal(stack: Any, layer: Any) -> str | None:
    block = layer.self_attn
    family = (_name(stack), _name(layer), _name(block))
    if family not in _versions.VLLM_FAMILIES | _versions.TRANSFORMERS_FAMILIES:
        return type(layer).__name__
    if "forward" in vars(layer):
        return "offloaded weights"
    if not _has_our_products(block, "qkv_proj", "o_proj"):
        return "other linear kernels"
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [block.q_norm, block.k_norm] if _norms_heads(block) else []
    if not all(map(_norms.is_plain, norms)):
        return "other norm kernels"
    attention = block.attn
    if type(attention) is not Attention or type(attention.impl) is not PagedImpl:
        return "other attention"
    if attention.kv_sharing_target_layer_name or getattr(attention, "calculate_kv_scales", False):
        return "a shared or calibrated cache"
    if getattr(block, "do_llama_4_scaling", False) or getattr(layer, "ada_rms_norm_t_cond", None):
        return "scaled queries or norms"
    if family in _versions.VLLM_FAMILIES and not _rope.is_table(block.rotary_emb):
        return type(block.rotary_emb).__name__
    return None


def _second_half(mlp: Any, config: Any) -> Any:
    if _name(mlp) in _versions.GATED_MLPS and getattr(mlp, "expert_gate", None) is None:
        activation = getattr(mlp.act_fn, "act", mlp.act_fn)  # It may be wrapped with a quantiser.
        if type(activation) is SiluAndMul and _has_our_products(mlp, "gate_up_proj", "down_proj"):
            linears = mlp.gate_up_proj, mlp.down_proj
            if all(_linear.is_block_fp8(each) and each.bias is None for each in linears):
                return _block_fp8_half
            return _gated_half
    if _name(mlp) == _versions.EXPERT_BLOCK and mlp.shared_expert is None:
        experts = mlp.experts.routed_experts
        if (
            isinstance(experts.quant_method, Experts)
            and experts.expert_map is None
            and experts.moe_config.hidden_dim == experts.moe_config.hidden_dim_unpadded
            and type(mlp.experts.router).__name__ == "FusedTopKRouter"
            and isinstance(mlp.gate.quant_method, _linear.Linear)
            and not _versions.returns_routed_experts(config)
        ):
            return _expert_half
    return _any_half


def fuse(stack: Any, config: Any) -> str | None:
    """Fuses all of a stack's layers, or else gives the reason that it fuses none."""
    layers = layers_of(stack)
    for layer in layers:
        if reason := _refusal(stack, layer):
            return reason
    is_last_stage = _norms.is_plain(stack.norm)
    from_transformers = hasattr(stack, "rotary_emb")
    if from_transformers:
        like = layers[0].input_layernorm.weight.data
        table = _rope.tabulate(stack.rotary_emb, config.model_config.max_model_len, like)
        if table is None:
            return f"{stack.rotary_emb.rope_type} rope"
    elif is_last_stage:
        stack.norm.forward = MethodType(_final_norm, stack.norm)

    for layer in layers:
        rope = getattr(layer.self_attn, "rotary_emb", None)
        # As a buffer, it is restored when the engine wakes from sleep.
        layer.register_buffer("cos_sin", rope.cos_sin_cache if rope else table, persistent=False)
        layer.interleaved = rope is not None and not rope.is_neox_style
        layer.norms_heads = _norms_heads(layer.self_attn)
        layer.second_half = _second_half(layer.mlp, config)
        layer.ends_stage = layer is layers[-1] and not is_last_stage
        layer.forward = MethodType(_transformers_layer if from_transformers else _vllm_layer, layer)

    splitting = config.compilation_config.splitting_ops or []
    if "vllm::unified_attention_with_output" in splitting and _operators.ATTENTION not in splitting:
        splitting.append(_operators.ATTENTION)
    return None
