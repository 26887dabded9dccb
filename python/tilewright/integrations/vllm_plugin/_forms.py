"""The forms in which a layer holds its weights, as names and lists that an operator can take."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewright._parameters import Weights
from tilewright._weights import PARTS, PackedWeights

Tensors = list[Tensor | None]
"""A matrix, or the experts' matrices, as [N,K]: the weight and its scale, or all of PARTS."""

PLAIN = "plain"
FP8 = "fp8"  # Inputs are rounded to fp8 too.
WEIGHT_ONLY_FP8 = "weight-only fp8"
INT8 = "weight-only int8"  # Held as uint8, as MLA casts a layer's input to any other integer type.
WEIGHT_ONLY = (WEIGHT_ONLY_FP8, INT8)
PACKED = ("int4", "mxfp4", "nvfp4")

# vLLM's models look for `weight`, to learn a layer's device and type.
_NAMES = ("weight", *(f"weight_{part}" for part in PARTS[1:]))


def flatten(weights: PackedWeights) -> Tensors:
    return [getattr(weights, part) for part in PARTS]


def unflatten(form: str, tensors: list[Any], k: int) -> tuple[Weights, Tensor | None]:
    """The weights, and the scale that goes beside them."""
    if form in PACKED:
        return PackedWeights(form, k, *tensors), None
    return tensors[0].view(torch.int8) if form == INT8 else tensors[0], tensors[1]


def right_operand(form: str, tensors: Tensors, k: int) -> tuple[Weights, Tensor | None]:
    """`gemm`'s b and b_scale."""
    weights, scale = unflatten(form, tensors, k)
    b = weights.T if isinstance(weights, Tensor) else weights
    return b, None if scale is None else scale.T


def expert_operands(
    form: str, gate_up: Tensors, down: Tensors, hidden: int
) -> tuple[Weights, Weights, dict[str, Any]]:
    """`moe`'s two weights, and the keywords that go with them."""
    w_gate_up, gate_up_scale = unflatten(form, gate_up, hidden)
    w_down, down_scale = unflatten(form, down, w_gate_up.shape[1] // 2)
    scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
    return w_gate_up, w_down, scales | {"weight_only": form in WEIGHT_ONLY}


def store(layer: nn.Module, prefix: str, tensors: Tensors) -> None:
    """They replace the checkpoint's tensors, so that those are freed. The bias stays."""
    for name in list(layer._parameters):
        if name.startswith(prefix) and name != f"{prefix}bias":
            delattr(layer, name)
    for index, name in enumerate(_NAMES):
        tensor = tensors[index] if index < len(tensors) else None
        parameter = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
        layer.register_parameter(prefix + name, parameter)


def stored(layer: nn.Module, prefix: str = "") -> Tensors:
    return [getattr(layer, prefix + name) for name in _NAMES]
