"""vLLM's `fused_experts`. Its enums and configurations are read by their attributes' names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._arguments import UnsupportedError, refuse, require_layout
from tilewright.integrations._experts import ACTIVATIONS, BLOCKS, Gate, Projection, run_experts
from tilewright.integrations._indices import fill_nan, require_indices, within


def _swiglu_step(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return torch.nn.functional.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


_PLAIN = ("silu", "gelu", "gelu_tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: Gate(name) for name in _PLAIN},
    "gelu_pytorch_tanh": Gate("gelu_tanh"),
    "swigluoai": Gate(interleaved=True, limit=7.0, silu_alpha=1.702, up_offset=1.0),
    "swigluoai_uninterleave": Gate(),
    "swiglustep": _swiglu_step,
    **{f"{name}_no_mul": ACTIVATIONS[name] for name in _PLAIN},
    "relu2_no_mul": lambda x: x.relu().square(),
}
_GATE_SETTINGS = {
    "gemm1_clamp_limit": "limit",
    "gemm1_alpha": "silu_alpha",
    "gemm1_beta": "up_offset",
}
# The settings that vLLM's kernel for an activation reads. It has constants for the others.
_SETTABLE = {"silu": ("gemm1_clamp_limit",), "swigluoai_uninterleave": tuple(_GATE_SETTINGS)}
_KNOWN_TENSORS = ("w1_bias", "w2_bias", "w1_scale", "w2_scale", "a1_scale", "a2_scale")
_OTHER_FORMATS = (
    *("w1_zp", "w2_zp", "g1_alphas", "g2_alphas", "a1_gscale", "a2_gscale"),
    *("ocp_mx_scheme", "deferred_activation_key"),
)
_OTHER_QUANTISATIONS = (
    *("quant_dtype", "weight_quant_dtype"),
    *("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"),
)


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str | Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
    *,
    inplace: bool = False,
) -> Tensor:
    """The expert layer. `inplace`, from earlier releases, puts the result in `hidden_states`."""
    require_layout("[T,H]", hidden_states=hidden_states)
    require_layout("[E,outputs,inputs]", w1=w1, w2=w2)
    require_layout("[T,top_k]", topk_weights=topk_weights, topk_ids=topk_ids)
    if topk_ids.shape != topk_weights.shape or len(topk_ids) != len(hidden_states):
        raise ValueError(
            f"topk_ids and topk_weights have shapes {list(topk_ids.shape)} and "
            f"{list(topk_weights.shape)}, but both must be [T,top_k] with T = {len(hidden_states)}"
        )
    _refuse_other_formats(quant_config)
    up, down = _projection(1, w1, quant_config), _projection(2, w2, quant_config)
    layer = (up, _activation(activation, quant_config), down)
    ids = _local_ids(topk_ids, len(w1), global_num_experts, expert_map)

    if apply_router_weight_on_input:  # Each choice becomes a token of its own.
        if up.bias is not None:
            raise UnsupportedError("apply_router_weight_on_input needs experts with no w1_bias")
        x = (hidden_states[:, None] * topk_weights[..., None]).to(hidden_states.dtype).flatten(0, 1)
        out = run_experts(x, *layer, ids.reshape(-1, 1), topk_weights.new_ones((len(x), 1)))
        out = out.unflatten(0, ids.shape).sum(dim=1)
    else:
        out = run_experts(hidden_states, *layer, ids, topk_weights)
    if expert_map is not None:
        fill_nan(out, (ids == len(w1)).any(dim=1, keepdim=True))
    return hidden_states.copy_(out) if inplace else out


def _refuse_other_formats(config: Any) -> None:
    if isinstance(config, Mapping):
        raise TypeError("quant_config must have its settings as attributes, and not as keys")
    refuse(**{name: getattr(config, name, None) is not None for name in _OTHER_FORMATS})
    for name, value in getattr(config, "__dict__", {}).items():
        if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
            raise UnsupportedError(f"quant_config.{name} is a tensor that tilewright does not know")


def _local_ids(ids: Tensor, experts: int, global_experts: int, expert_map: Tensor | None) -> Tensor:
    """Ids among this rank's experts. Under a map, `experts` itself stands for a wrong entry."""
    if ids.dtype == torch.uint32:  # Some of vLLM's routers give these.
        ids = ids.view(torch.int32)
    require_indices(topk_ids=ids, expert_map=expert_map)
    known = experts if expert_map is None else len(expert_map)
    if global_experts not in (-1, known):
        source = "w1, as there is no expert_map" if expert_map is None else "expert_map"
        raise ValueError(
            f"global_num_experts is {global_experts}, but must be -1 or {known}: the length of "
            + source
        )
    if expert_map is None:
        return ids
    require_layout("[global_num_experts]", expert_map=expert_map)
    sound = within("expert_map", expert_map, -1, experts - 1, "one of w1's experts, or -1")
    inside = ids.clamp(0, known - 1)
    return expert_map.where(sound, experts)[inside].where(inside == ids, -1)


def _activation(activation: str | Enum, config: Any) -> Callable[[Tensor], Tensor]:
    name = activation.value if isinstance(activation, Enum) else activation
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UnsupportedError(f"activation is {name!r}, but must be one of {known}")
    function = _ACTIVATIONS[name]
    given: dict[str, Any] = {key: getattr(config, key, None) for key in _GATE_SETTINGS}
    given = {key: value for key, value in given.items() if value is not None}
    if name == "swigluoai_uninterleave" and "gemm1_clamp_limit" not in given:
        raise ValueError(f"activation is {name!r}, which needs quant_config.gemm1_clamp_limit")
    for key, value in given.items():
        if key in _SETTABLE.get(name, ()):
            assert isinstance(function, Gate)
            function = replace(function, **{_GATE_SETTINGS[key]: value})
        elif value != getattr(function, _GATE_SETTINGS[key], None):
            raise UnsupportedError(f"{key} must be None, as activation is {name!r}")
    return function


def _projection(number: int, weight: Tensor, config: Any) -> Projection:
    names = (f"w{number}_bias", f"w{number}_scale", f"a{number}_scale")
    bias, scale, input_scale = (getattr(config, name, None) for name in names)
    if not getattr(config, "use_fp8_w8a8", False):
        rounds = any(getattr(config, name, None) for name in _OTHER_QUANTISATIONS)
        if weight.itemsize == 1 or rounds or scale is not None or input_scale is not None:
            raise UnsupportedError(
                f"w{number} is {weight.dtype}, but the one quantisation that tilewright supports "
                "is fp8 weights with a quant_config that has use_fp8_w8a8"
            )
        return Projection(weight, bias)

    if scale is None or weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"use_fp8_w8a8 needs w{number} in float8_e4m3fn, and w{number}_scale")
    if (block := getattr(config, "block_shape", None)) is not None:
        if list(block) != [128, 128]:
            raise UnsupportedError(f"block_shape is {list(block)}, but must be [128, 128]")
        if input_scale is not None:
            raise ValueError(f"a{number}_scale must be None, as blocks find their own scales")
        return Projection(weight, bias, scale, BLOCKS)
    experts, outputs, _ = weight.shape
    if (*scale.shape, 1, 1, 1)[:3] not in ((experts, 1, 1), (experts, outputs, 1)):
        raise ValueError(
            f"w{number}_scale has shape {list(scale.shape)}, but with no block_shape must hold one "
            f"value for each of the {experts} experts, or for each of their {outputs} outputs"
        )
    scale = scale.reshape(experts, -1, 1)
    if input_scale is not None:
        if input_scale.numel() != 1:
            shape = list(input_scale.shape)
            raise UnsupportedError(f"a{number}_scale has shape {shape}, but must be one value")
        return Projection(weight, bias, scale, input_scale.reshape(()))
    by_token = getattr(config, "per_act_token_quant", False)
    return Projection(weight, bias, scale, (1 if by_token else -1, -1))
