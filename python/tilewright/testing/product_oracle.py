"""Products, expert layers and quantisation in plain PyTorch, at a chosen precision.

In fp64 they give the right answer. In the output's type, with every step rounded to it, they give
the error that the accuracy rule allows twice over.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._parameters import Weights
from tilewright.testing.memory import bits
from tilewright.testing.problem import is_fp8
from tilewright.testing.products import (
    SCALE_BLOCK,
    SMALL_SCALE_BLOCK,
    ExpertLayer,
    Product,
    RoutedLayer,
)
from tilewright.testing.route import RouteExpectation

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda values: values,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates, so that the plain result is always a number."""
    if dtype.itemsize > 2:
        return values.to(dtype)
    limit = torch.finfo(dtype).max
    return values.float().clamp(-limit, limit).to(dtype)


def quantized(
    x: Tensor, block: tuple[int, int] = (1, SCALE_BLOCK), dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """What `quantize` returns, to the bit."""
    rows, columns = x.shape[-2:]
    height, width = (
        max(extent, 1) if side < 0 else side
        for side, extent in zip(block, (rows, columns), strict=True)
    )
    sizes = x.float().abs().nan_to_num(nan=0, posinf=0)
    sizes = functional.pad(sizes, (0, -columns % width, 0, -rows % height))
    peaks = sizes.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax(dim=(-3, -1))
    # Given a Python number, a GPU would multiply by its reciprocal, which rounds differently.
    scale = peaks / peaks.new_full((), torch.finfo(dtype).max)
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    return rounded(x.float().where(x.isfinite(), torch.nan) / _spread(scale, x.shape), dtype), scale


def could_round_to(sums: Tensor, through: torch.dtype, values: Tensor, scale: Tensor) -> bool:
    """Whether `quantize` could make these of fp32 sums, had they been added in another order."""
    slack = sums.abs().amax(-1, keepdim=True) * 2**-20
    least, most = (
        quantized((sums.abs() + by).clamp(min=0).to(through))[1] for by in (-slack, slack)
    )
    low, high = (
        rounded((sums + by).to(through).float() / _spread(scale, sums.shape), values.dtype).float()
        for by in (-slack, slack)
    )
    between = (low <= values.float()) & (values.float() <= high)
    return bool(between.all() and ((scale == least) | (scale == most)).all())


def _block_side(blocks: int, extent: int) -> int:
    """Where both sides give this many, there is one block, and they mean the same."""
    return SCALE_BLOCK if blocks == -(-extent // SCALE_BLOCK) else SMALL_SCALE_BLOCK


def _spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats the value of each block, so that the scales broadcast to the shape."""
    for axis in (-2, -1) if scale.dim() >= 2 else ():
        if scale.shape[axis] not in (1, shape[axis]):
            side = _block_side(scale.shape[axis], shape[axis])
            scale = scale.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scale


def has_small_blocks(problem: Product) -> bool:
    """Whether either operand has its scales in blocks of 32."""
    for operand, name in ((problem.a, "a_scale"), (problem.b, "b_scale")):
        scale = problem.options.get(name)
        if isinstance(scale, Tensor) and scale.dim() >= 2:
            for blocks, extent in zip(scale.shape[-2:], operand.shape[-2:], strict=True):
                if blocks not in (1, extent) and _block_side(blocks, extent) == SMALL_SCALE_BLOCK:
                    return True
    return False


def _stored(weights: Weights, index: int | None = None, *, as_b: bool = False) -> Tensor:
    """The weights, or one matrix. Packed ones give their true values, as [K, N] if `as_b`."""
    if isinstance(weights, Tensor):
        return weights if index is None else weights[index]
    values = (weights if index is None else weights.expert(index)).dequantize(torch.float64)
    return values.mT if as_b else values


def rounds_inputs(layer: ExpertLayer | RoutedLayer) -> bool:
    """Whether each product's input is rounded to e4m3."""
    fp8 = isinstance(layer.w_down, Tensor) and is_fp8(layer.w_down.dtype)
    return fp8 and not layer.options.get("weight_only")


def _true_values(stored: Tensor, scale: Any, dtype: torch.dtype) -> Tensor:
    values = stored.to(torch.promote_types(dtype, torch.float32))
    if scale is not None:
        values = values * (
            _spread(scale.float(), stored.shape) if torch.is_tensor(scale) else scale
        )
    return rounded(values, dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch sums 16-bit products in fp32 too, but very slowly on most CPUs."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return rounded(a.to(wide) @ b.to(wide), a.dtype)


def rows_of(tensor: Any, rows: Sequence[int] | None) -> Any:
    """These rows, or all for None. A value that is the same for every row stays as it is."""
    if rows is None or not torch.is_tensor(tensor) or tensor.dim() < 2 or tensor.shape[-2] == 1:
        return tensor
    return bits(tensor)[..., list(rows), :].view(tensor.dtype)


def _of_group(tensor: Any, group: int, groups: int) -> Any:
    varies = torch.is_tensor(tensor) and tensor.dim() > 0 and len(tensor) == groups
    return tensor[group] if varies else tensor


def normalised(x: Tensor, options: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """x after any norm in the options. Unless `dtype` is fp64, it is rounded back to x's type."""
    if (weight := options.get("norm_weight")) is None:
        return x
    values = x.to(torch.promote_types(dtype, torch.float32))
    mean = values.square().mean(dim=-1, keepdim=True)
    values = values * (mean + options.get("norm_eps", 1e-6)).rsqrt()
    values = values * (weight.to(values.dtype) + options.get("norm_offset", 0.0))
    return values if dtype == torch.float64 else rounded(values, x.dtype)


def activate(sums: Tensor, options: dict[str, Any]) -> Tensor:
    """What a GEMM's activation, and any gate, make of these sums."""
    activation = ACTIVATIONS[options.get("activation")]
    if not options.get("gated"):
        return activation(sums)
    gate, up = sums.tensor_split(2, dim=-1)
    return activation(gate) * up


def multiply(problem: Product, rows: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """These rows, in rising order, of the result before its activation."""
    options = problem.options
    a = normalised(rows_of(problem.a, rows), options, dtype)
    a = _true_values(a, rows_of(options.get("a_scale"), rows), dtype)
    b_scale, bias = options.get("b_scale"), options.get("bias")
    if problem.offsets is None:
        out = _matmul(a, _true_values(_stored(problem.b, as_b=True), b_scale, dtype))
        out = rounded(out * options.get("alpha", 1.0), dtype)
        for term, factor in ((bias, 1.0), (options.get("c"), options.get("beta", 1.0))):
            if term is not None and factor:
                out = rounded(out + factor * rounded(rows_of(term, rows), dtype), dtype)
        return out

    out = a.new_zeros(len(a), problem.columns)
    numbers = range(len(a)) if rows is None else rows
    for group, members in enumerate(problem.groups()):
        own = slice(bisect_left(numbers, members.start), bisect_left(numbers, members.stop))
        if own.start < own.stop:
            scale = _of_group(b_scale, group, problem.b.shape[0])
            b = _true_values(_stored(problem.b, group, as_b=True), scale, dtype)
            out[own] = _matmul(a[own], b)
            if bias is not None:
                out[own] += rounded(bias[group], dtype)
    return out


def run_experts(layer: ExpertLayer, tokens: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """These tokens' results."""
    options = layer.options
    x, ids, weights = (
        tensor if tokens is None else tensor[list(tokens)]
        for tensor in (layer.x, layer.expert_ids, layer.expert_weights)
    )

    def project(inputs: Tensor, name: str, expert: int) -> Tensor:
        matrix = _stored(getattr(layer, f"w_{name}"), expert)
        scale, bias = (options.get(f"{name}_{part}") for part in ("scale", "bias"))
        stored, input_scale = inputs, None
        if rounds_inputs(layer):
            assert scale is not None
            side = _block_side(scale.shape[-1], matrix.shape[-1])
            stored, input_scale = quantized(inputs, (1, side))
        matrix = _true_values(matrix, None if scale is None else scale[expert], dtype)
        out = _matmul(_true_values(stored, input_scale, dtype), matrix.T)
        return out if bias is None else out + rounded(bias[expert], dtype)

    choices: dict[int, list[int]] = {}
    for choice, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < layer.w_down.shape[0]:
            choices.setdefault(expert, []).append(choice)
    terms = x.new_zeros(ids.numel(), x.shape[1], dtype=dtype)
    shares = rounded(weights.reshape(-1, 1).double(), dtype)
    for expert, chosen in choices.items():
        index = torch.tensor(chosen).to(x.device, non_blocking=True)
        hidden = _gated(project(x[index // ids.shape[1]], "gate_up", expert), options)
        terms[index] = project(hidden, "down", expert) * shares[index]
    return terms.view(*ids.shape, x.shape[1]).sum(dim=1)


def routing_of(layer: RoutedLayer) -> RouteExpectation:
    """For all of its tokens."""
    names = {"routing_bias": "bias", "routing_scale": "scale"}
    names |= {name: name for name in ("top_k", "scoring", "renormalize", "groups", "top_groups")}
    given = {names[k]: v for k, v in layer.options.items() if k in names and v is not None}
    return RouteExpectation(layer.logits, **given)


def run_routed(layer: RoutedLayer, tokens: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """These tokens' results. The routing is fp64's at any precision."""
    routing, options = routing_of(layer), layer.options
    x, weights = normalised(layer.x, options, dtype), routing.weights(routing.ids)
    experts = ExpertLayer(x, layer.w_gate_up, layer.w_down, routing.ids, weights, options)
    out = run_experts(experts, tokens, dtype)
    residual = options.get("residual")
    return out if residual is None else out + rounded(rows_of(residual, tokens), dtype)


def _gated(both: Tensor, options: dict[str, Any]) -> Tensor:
    width = both.shape[1] // 2
    gate, up = both[:, :width], both[:, width:]
    if options.get("interleaved"):
        gate, up = both[:, 0::2], both[:, 1::2]
    if (limit := options.get("limit")) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if (activation := options.get("activation", "silu")) == "silu":
        gate = gate * torch.sigmoid(options.get("silu_alpha", 1.0) * gate)
    else:
        gate = ACTIVATIONS[activation](gate)
    up_offset: float = options.get("up_offset", 0.0)
    return gate * (up + up_offset)
