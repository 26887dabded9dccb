"""The function that a model's experts call.

A model states its gate as a method, `_apply_gate`. Those of transformers' own that the kernels can
fuse are listed here by name. Any other is called between two grouped products, so an unknown gate
costs time but not correctness.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations._experts import Gate, Projection, run_experts

_ACTIVATIONS: dict[type, str] = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def _own_activation(module: Any, limit: float | None = None) -> Gate | None:
    function = module.act_fn
    name = "silu" if function is torch.nn.functional.silu else _ACTIVATIONS.get(type(function))
    return None if name is None else Gate(name, limit=limit)


def _gpt_oss_form(limit: float, alpha: float, interleaved: bool = False) -> Gate:
    return Gate("silu", interleaved, limit, silu_alpha=alpha, up_offset=1.0)


_GATES: dict[str, Callable[[Any], Gate | None]] = {
    "_default_apply_gate": _own_activation,
    "DeepseekV4Experts": lambda m: _own_activation(m, m.limit),
    "Glm5NextTextExperts": lambda m: Gate(limit=m.swiglu_limit),
    "HYV4Experts": lambda m: Gate(limit=m.swiglu_limit),
    "GptOssExperts": lambda m: _gpt_oss_form(m.limit, m.alpha, interleaved=True),
    "OpenAIPrivacyFilterExperts": lambda m: _gpt_oss_form(m.limit, m.alpha),
    "MiniMaxM3VLExperts": lambda m: _gpt_oss_form(m.swiglu_limit, m.swiglu_alpha),
    "FP8Experts": lambda m: (
        _own_activation(m, m.limit)
        if m.swiglu_alpha is None
        else _gpt_oss_form(m.swiglu_limit, m.swiglu_alpha)
    ),
}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _stock_name(function: Callable[..., Any]) -> str:
    """A gate's key in _GATES, if transformers defines it. The compiler cannot read such names."""
    is_stock = function.__module__.startswith("transformers.")
    return function.__qualname__.removesuffix("._apply_gate") if is_stock else ""


def _activation_of(module: Any) -> Any:
    if not module.has_gate:
        return module.act_fn
    method = module._apply_gate
    describe = _GATES.get(_stock_name(method.__func__)) if isinstance(method, MethodType) else None
    gate = None if describe is None else describe(module)
    return method if gate is None else gate


def _projection(module: Any, name: str) -> Projection:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if weight.itemsize > 1:
        return Projection(weight.mT if module.is_transposed else weight, bias)
    form = (weight.dtype, tuple(module.block_size or ()), module.activation_scheme)
    if form != (torch.float8_e4m3fn, (128, 128), "dynamic"):
        raise UnsupportedError(
            f"the experts' type, block size and activation scheme are {form}, but quantised "
            "experts must have float8_e4m3fn, (128, 128) and 'dynamic'"
        )
    return Projection(weight, bias, getattr(module, f"{name}_scale_inv").float())


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes and returns [T,H]. Under expert parallelism, other ranks' ids are past the last."""
    # Decoding is bound by the host, so the usual layer calls no helper on its way to the kernels.
    stock_gate = getattr(module._apply_gate, "__func__", None) is _default_apply_gate
    if stock_gate and module.has_gate and not (module.has_bias or module.is_transposed):
        name, gate_up = _ACTIVATIONS.get(type(module.act_fn)), module.gate_up_proj
        if name is not None and gate_up.dtype == hidden_states.dtype:
            down = module.down_proj
            return tw.moe(hidden_states, gate_up, down, top_k_index, top_k_weights, activation=name)

    up = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    layer = (up, _activation_of(module), _projection(module, "down_proj"))
    if up.scale is not None or hidden_states.dtype == up.weight.dtype:
        return run_experts(hidden_states, *layer, top_k_index, top_k_weights)
    # Autocast leaves the output of a norm in fp32.
    x = hidden_states.to(up.weight.dtype)
    return run_experts(x, *layer, top_k_index, top_k_weights).to(hidden_states.dtype)
