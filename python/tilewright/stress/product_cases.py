"""Random mixtures of sizes, layouts, types and options, for GEMMs and expert layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.stress.dice import BF16, E4M3, E5M2, FLOATS, FP16, FP32, Dice
from tilewright.testing import Operands, expert_layer, gemm_problem, grouped_problem, routed_layer
from tilewright.testing.memory import AWKWARD_LAYOUTS, PITCHED_LAYOUTS, guarded
from tilewright.testing.problem import is_fp8
from tilewright.testing.product_builders import SCALES
from tilewright.testing.product_oracle import ACTIVATIONS
from tilewright.testing.trials import Trial, gemm_quantize_trial, product_trial, quantize_trial

_ANY_LAYOUT = ("contiguous", *PITCHED_LAYOUTS, *AWKWARD_LAYOUTS)
_OUTPUT_TYPES = (*FLOATS * 2, E4M3, E5M2)


def extent(dice: Dice, most: int) -> int:
    """Half of them lie at the edge of a tile."""
    if dice.chance(0.5):
        return dice.between(1, most)
    step = dice.pick(16, 64, 128)
    return max(step * dice.between(0, most // step) + dice.between(-1, 1), 1)


def layouts(dice: Dice) -> tuple[str, str]:
    if dice.chance(0.4):
        return "pitched", "pitched_columns"  # As in a linear layer.
    choices = dice.pick(PITCHED_LAYOUTS, _ANY_LAYOUT)
    return dice.pick(*choices), dice.pick(*choices)


def out_layout(dice: Dice) -> str | None:
    return dice.pick(None, "pitched", "pitched", dice.pick(*_ANY_LAYOUT))


def _operands(dice: Dice) -> Operands:
    dtype = dice.pick(*(BF16, FP16, E4M3) * 2, FP32, E5M2, torch.int8)
    scales: tuple[str | None, str | None] = (None, None)
    if is_fp8(dtype) and dice.chance(0.4):
        scales = ("block", "block")
    elif dtype == torch.int8 or dice.chance(0.4):
        kinds = SCALES if is_fp8(dtype) else SCALES[:-1]
        scales = (dice.pick(*kinds), dice.pick(*kinds))
    return Operands(
        dtype=dtype,
        b_dtype=dice.pick(E4M3, E4M3, E5M2) if is_fp8(dtype) else None,
        device=dice.device,
        layouts=layouts(dice),
        scales=scales,
        index_dtype=dice.index_dtype(),
        seed=dice.seed(),
    )


def term(dice: Dice, shape: Sequence[int]) -> Tensor:
    """A bias, or c."""
    layout = dice.pick(*_ANY_LAYOUT if len(shape) > 1 else ("contiguous", "misaligned"))
    return guarded(dice.normal(shape, dice.pick(*FLOATS)), layout)


def some_of(dice: Dice, *choices: dict[str, Any]) -> dict[str, Any]:
    chosen = dice.random.sample(choices, dice.between(0, len(choices)))
    return {name: value for options in chosen for name, value in options.items()}


def gemm(dice: Dice) -> Trial:
    operands, batch = _operands(dice), dice.pick(None, None, None, 1, 3)
    m, n, k = (extent(dice, most) for most in dice.sized(cpu=(130, 270, 400), gpu=(900,) * 3))
    if dice.chance(0.2):
        m, k = m // 8 + 1, k * 8
    if operands.dtype == torch.int8 and dice.chance(0.5):  # Exact, in int32.
        problem = gemm_problem(m, n, k, replace(operands, scales=(None, None)), batch=batch)
        return product_trial(problem, out_layout(dice))
    problem = gemm_problem(m, n, k, operands, batch=batch, out_dtype=dice.pick(*_OUTPUT_TYPES))
    options = some_of(
        dice,
        {"alpha": dice.random.uniform(-2, 2)},
        {"bias": term(dice, dice.pick([n], [m, 1]))},
        {"c": term(dice, problem.out_shape), "beta": dice.random.uniform(-2, 2)},
        {"activation": dice.pick(*ACTIVATIONS)},
    )
    if n % 2 == 0 and "c" not in options and dice.chance(0.5):
        options["gated"] = True
    return product_trial(problem.with_options(**options), out_layout(dice))


def gemm_quantize(dice: Dice) -> Trial:
    """Half of them are the first product of an fp8 model's MLP."""
    operands = _operands(dice)
    m, width, k = (extent(dice, most) for most in dice.sized(cpu=(70, 200, 300), gpu=(700,) * 3))
    options = some_of(dice, {"gated": True}, {"activation": dice.pick(*ACTIVATIONS)})
    if dice.chance(0.5):
        operands = replace(operands, dtype=E4M3, b_dtype=E4M3, scales=("block", "block"))
        width, options["gated"] = 128 * (1 + width // 128), True
    options |= some_of(dice, {"bias": term(dice, dice.pick([2 * width], [m, 1]))})
    return gemm_quantize_trial(gemm_problem(m, 2 * width, k, operands, **options))


def _layer_term(dice: Dice, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Mostly as a model holds it, since the fused kernels take no other."""
    return guarded(dice.normal(shape, dtype)) if dice.chance(0.8) else term(dice, shape)


def norm(dice: Dice, width: int, dtype: torch.dtype) -> dict[str, Any]:
    offset = dice.pick(0.0, 1.0)
    weight = _layer_term(dice, (width,), dtype).div_(4).add_(1 - offset)
    return {
        "norm_weight": weight,
        "norm_eps": dice.pick(1e-6, 1e-5, 0.5),
        "norm_offset": offset,
    }


def linear(dice: Dice) -> Trial:
    """A model's linear layer at a decoding step, with the norm before it and what follows it."""
    m = dice.between(1, dice.pick(8, 70))
    # The rule compares two largest errors, which says little unless there are many values.
    step = dice.pick(2, 16, 16, 16)
    n = step * dice.between(256 // step, dice.sized(cpu=450, gpu=6000) // step)
    k = dice.pick(1, 8, 8, 8) * extent(dice, dice.sized(cpu=64, gpu=640))
    operands = Operands(
        dtype=dice.pick(BF16, BF16, FP16, FP16, FP32),
        device=dice.device,
        layouts=("pitched", "pitched_columns") if dice.chance(0.7) else layouts(dice),
        seed=dice.seed(),
    )
    options = some_of(
        dice,
        norm(dice, k, operands.dtype),
        {"bias": _layer_term(dice, [n], operands.dtype)},
        dice.pick({"gated": True}, {"c": _layer_term(dice, (m, n), operands.dtype)}),
        {"activation": dice.pick(*ACTIVATIONS)},
    )
    return product_trial(gemm_problem(m, n, k, operands, **options), out_layout(dice))


def grouped(dice: Dice) -> Trial:
    groups, most = dice.pick(*dice.sized(cpu=[(12, 4), (4, 70)], gpu=[(70, 9), (9, 600)]))
    sizes = [extent(dice, most) * dice.chance(0.8) for _ in range(dice.between(1, groups))]
    n, k = (extent(dice, dice.sized(cpu=270, gpu=700)) for _ in range(2))
    problem = grouped_problem(
        sizes,
        n,
        k,
        _operands(dice),
        padding=dice.pick(0, 1, 200),
        out_dtype=dice.pick(*_OUTPUT_TYPES),
        **some_of(dice, {"bias": term(dice, (len(sizes), n))}),
    )
    return product_trial(problem, out_layout(dice))


def _experts(dice: Dice, experts: int, hidden: int, width: int) -> tuple[Operands, dict[str, Any]]:
    operands = Operands(
        dtype=dice.pick(BF16, BF16, FP16, FP32),
        device=dice.device,
        layouts=("pitched", "pitched_columns") if dice.chance(0.5) else layouts(dice),
        index_dtype=dice.index_dtype(),
        seed=dice.seed(),
    )
    if dice.chance(0.3):
        operands = replace(operands, b_dtype=dice.pick(E4M3, E4M3, E5M2), scales=(None, "block"))
    return operands, expert_options(dice, experts, hidden, width, operands.dtype)


def expert_options(
    dice: Dice, experts: int, hidden: int, width: int, dtype: torch.dtype
) -> dict[str, Any]:
    return some_of(
        dice,
        {"gate_up_bias": _layer_term(dice, (experts, 2 * width), dtype)},
        {"down_bias": _layer_term(dice, (experts, hidden), dtype)},
        {"interleaved": True},
        {"limit": 1.5, "up_offset": 1.0},
        {"silu_alpha": 1.702} if dice.chance(0.5) else {"activation": dice.pick(*ACTIVATIONS)},
    )


def moe(dice: Dice) -> Trial:
    tokens = extent(dice, dice.pick(4, dice.sized(cpu=40, gpu=600)))
    experts = dice.between(1, dice.sized(cpu=6, gpu=20))
    # The rule compares two largest errors, which says little unless there are many values.
    sizes = (63 + extent(dice, dice.sized(cpu=200, gpu=500)) for _ in range(2))
    step = dice.pick(1, 8, 128)  # The fused kernel takes only such multiples.
    hidden, width = (max(size // step, 1) * step for size in sizes)
    operands, options = _experts(dice, experts, hidden, width)
    top_k = dice.between(1, min(experts, 8))
    layer = expert_layer(tokens, experts, top_k, hidden, width, operands, **options)
    if dice.chance(0.3):  # Experts that live on other ranks.
        elsewhere = dice.uniform((tokens, top_k), 0, 1) < 0.4
        layer.expert_ids.masked_fill_(elsewhere, dice.pick(-1, experts, 2**31 - 1))
    return product_trial(layer, out_layout(dice))


def routed_moe(dice: Dice) -> Trial:
    tokens = dice.between(1, dice.pick(2, 8, dice.sized(cpu=20, gpu=200)))
    groups, size = dice.pick(1, 1, 4), dice.between(1, dice.sized(cpu=5, gpu=40))
    experts, top_groups = groups * size, dice.between(1, groups)
    step = dice.pick(1, 8, 64, 64)
    hidden, width = (
        step * dice.between(128 // step, dice.sized(cpu=192, gpu=640) // step) for _ in range(2)
    )
    operands, options = _experts(dice, experts, hidden, width)
    options |= some_of(
        dice,
        norm(dice, hidden, operands.dtype),
        {"residual": _layer_term(dice, (tokens, hidden), operands.dtype)},
        {"scoring": dice.pick("sigmoid", "sqrtsoftplus")},
        {"routing_bias": guarded(dice.normal((experts,), dice.pick(*FLOATS)) / 8)},
        dice.pick({"renormalize": False}, {"routing_scale": 2.5}),
    )
    options |= {"groups": groups, "top_groups": top_groups}
    top_k = dice.between(1, min(top_groups * size, 10))
    layer = routed_layer(tokens, experts, top_k, hidden, width, operands, **options)
    return product_trial(layer, out_layout(dice))


def quantize(dice: Dice, sides: Sequence[int] = (1, 128, -1)) -> Trial:
    shape = [*dice.pick([], [], [2]), extent(dice, 300), extent(dice, 600)]
    sizes = dice.uniform([*shape[:-1], 1], -4, 4) + dice.uniform(shape[-1:], -2, 2)
    x = guarded((dice.normal(shape) * sizes.exp2()).to(dice.pick(*FLOATS)), dice.pick(*_ANY_LAYOUT))
    block = dice.pick((1, 128), (1, -1), (dice.pick(*sides), dice.pick(*sides)))
    weight = dice.normal(shape[-1:]).to(x.dtype) if dice.chance(0.3) else None
    return quantize_trial(x, block, dice.pick(E4M3, E4M3, E5M2), weight)


INDEXED = (grouped, moe)
# The calls with the most kernels come up twice.
DRAWS = (*INDEXED, gemm, quantize, gemm, grouped, linear, routed_moe, gemm_quantize)
