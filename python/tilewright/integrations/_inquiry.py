"""Asks the library whether a layer could run on a device, before an adapter changes the layer."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from tilewright._parameters import Weights
from tilewright._weights import PackedWeights
from tilewright.operators import Arguments, GemmArguments, MoeArguments, get_operators


def runs_linear(x: Tensor, b: Weights, columns: int, device: torch.device, **options: Any) -> bool:
    """Whether `gemm` has kernels for a decoder's uses of b. Tensors may be anywhere, or meta."""
    out = x.new_empty(len(x), columns)
    normed = {"norm_weight": x[0], "out": out}
    uses: list[dict[str, Any]] = [{"out": out}, {"c": out.clone(), "out": out}, normed]
    if columns % 2 == 0:
        half = x.new_empty(len(x), columns // 2)
        uses.append(normed | {"gated": True, "activation": "silu", "out": half})
    common = {"A": x, "B": b, "accumulator_type": torch.float32, **options}
    return all(_has_operator(GemmArguments(**common, **use), device) for use in uses)


def runs_experts(
    x: Tensor, gate_up: Weights, down: Weights, top_k: int, device: torch.device, **options: Any
) -> bool:
    """Whether `moe` has kernels for this layer. Tensors may be anywhere, or meta."""
    ids = x.new_empty(len(x), top_k, dtype=torch.int32)
    return _has_operator(MoeArguments(x, gate_up, down, ids, ids.float(), **options), device)


def _has_operator(arguments: Arguments, device: torch.device) -> bool:
    """An operator that takes some number of rows takes any, so one question settles a layer."""

    def there(value: Any) -> Any:
        if isinstance(value, PackedWeights):
            return value.map(there)
        if not isinstance(value, Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    with FakeTensorMode():
        moved = {each.name: there(getattr(arguments, each.name)) for each in fields(arguments)}
    try:
        operators = get_operators(replace(arguments, **moved))
    except RuntimeError:  # This build cannot reach the device: it has no CUDA, say.
        return False
    # A plain call does not take one that has never run on its hardware.
    return any(not each.metadata.never_run for each in operators)
