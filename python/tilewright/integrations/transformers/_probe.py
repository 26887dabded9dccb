"""Finds out what an expert layer computes, by running its own code on a small stand-in.

The stand-in has the layer's class and settings, but random fp32 weights on the CPU. So the probe
reaches every clamp, tells GELU from its approximation, and never waits for a GPU.
"""

import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations._experts import ACTIVATIONS, Gate

_WIDTH, _TOKENS = 8, 12


def fusable_gate(module: Any) -> Gate | None:
    """The gate with which `moe` computes this layer, if that is certain.

    Raises if the layer is not two GEMMs around an activation, with at most a norm after them.
    """
    # A new thread is free of the caller's autocast, default device and tracing modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, module).result()


@torch.no_grad()
def _probe(module: Any) -> Gate | None:
    random = torch.Generator().manual_seed(0)
    try:
        layer, inputs = _small_layer(module, random)
        wanted, found = _own_forward(type(module))(layer, *inputs), _in_steps(layer, *inputs)
        gate = _matching_gate(layer, random) if layer.has_gate else None
    except Exception:
        # The layer's code needs its real sizes or device. What transformers asks of any layer
        # under its interface still holds, and the general path assumes no more.
        return None
    if wanted.shape != found.shape or (wanted - found).norm() > 1e-4 * wanted.norm():
        raise UnsupportedError(
            f"{type(module).__name__} computes something that tilewright does not know: use "
            'experts_implementation="eager"'
        )
    return gate


def _own_forward(kind: type) -> Any:
    """The `forward` that our function stands in for. A subclass may do more around it."""
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    return inspect.unwrap(next((f for f in forwards if hasattr(f, "__wrapped__")), forwards[0]))


def _stand_in(module: Any, random: torch.Generator, given: dict[str, Tensor]) -> Any:
    """A shallow copy, whose tensors are `given` or random."""

    def replace(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or name in given:
            return given.get(name)
        return torch.rand(tensor.shape, generator=random) + 0.5

    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        bound = isinstance(value, MethodType) and value.__self__ is module
        vars(copy)[name] = MethodType(value.__func__, copy) if bound else value
    for group in ("_parameters", "_buffers"):
        vars(copy)[group] = {name: replace(name, x) for name, x in vars(module)[group].items()}
    parts = module._modules.items()
    vars(copy)["_modules"] = {name: x and _stand_in(x, random, {}) for name, x in parts}
    return copy


def _small_layer(module: Any, random: torch.Generator) -> tuple[Any, tuple[Tensor, ...]]:
    """A stand-in with narrow experts, all alike, and inputs for it."""
    transposed = getattr(module, "is_transposed", False)
    experts, hidden, width = module.down_proj.shape
    if transposed:
        hidden, width = width, hidden
    first, outputs = ("gate_up_proj", 2 * _WIDTH) if module.has_gate else ("up_proj", _WIDTH)
    given = {}
    for name, rows, columns in ((first, outputs, hidden), ("down_proj", hidden, _WIDTH)):
        weight = torch.randn(rows, columns, generator=random) / columns**0.5
        given[name] = (weight.T if transposed else weight).expand(experts, -1, -1)
        if module.has_bias:
            given[f"{name}_bias"] = torch.randn(rows, generator=random).expand(experts, -1)
    layer = _stand_in(module, random, given)
    for name, value in vars(module).items():
        if ("intermediate" in name or name == "expert_dim") and value == width:
            vars(layer)[name] = _WIDTH

    x = torch.randn(_TOKENS, hidden, generator=random) * torch.logspace(-1, 2, _TOKENS)[:, None]
    # As the first GEMM's rows grow, their weights shrink, so that every token counts.
    weights = torch.rand(_TOKENS, 2, generator=random) / x.square().mean(1, keepdim=True)
    return layer, (x, torch.tensor([0, experts - 1]).repeat(_TOKENS, 1), weights)


def _in_steps(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What the general path computes, for experts that are all alike."""

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(layer, name)[0]
        out: Tensor = rows @ (weight if getattr(layer, "is_transposed", False) else weight.T)
        return out + getattr(layer, f"{name}_bias")[0] if layer.has_bias else out

    rows = x.repeat_interleave(ids.shape[1], dim=0)
    if layer.has_gate:
        rows = project("down_proj", layer._apply_gate(project("gate_up_proj", rows)))
    else:
        rows = project("down_proj", layer.act_fn(project("up_proj", rows)))
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows, ids.flatten())
    total: Tensor = (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1)
    return total


def _matching_gate(layer: Any, random: torch.Generator) -> Gate | None:
    # Each row has its own magnitude, up to beyond fp16's largest value.
    size = torch.logspace(-2, 5, 256)[:, None]
    both = torch.randn(len(size), 2 * _WIDTH, generator=random) * size
    wanted = layer._apply_gate(both.clone())
    # 1 + tanh cancels, so GELU's rounding errors follow the row's largest values.
    slack = 2e-6 * (wanted.abs() + wanted.abs().amax(1, keepdim=True) + size * (size + 1))
    return next((g for g in _gates(layer) if ((g(both) - wanted).abs() <= slack).all()), None)


def _gates(layer: Any) -> Iterator[Gate]:
    """Every gate that `moe` can make of the layer's settings, the plainest first."""

    def settings(word: str) -> list[float]:
        named = (value for name, value in vars(layer).items() if word in name)
        return [float(value) for value in named if type(value) in (int, float) and value > 0]

    forms = [(name, 1.0) for name in ACTIVATIONS] + [("silu", x) for x in settings("alpha")]
    for interleaved, offset, limit, (activation, alpha) in product(
        (False, True), (0.0, 1.0), (None, *settings("limit")), forms
    ):
        yield Gate(activation, interleaved, limit, alpha, offset)
