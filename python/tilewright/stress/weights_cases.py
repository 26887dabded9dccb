"""Random GEMMs and expert layers with narrow weights: 4 bits, 8 bits, and fp8 in blocks of 32."""

from dataclasses import replace

import torch

from tilewright.stress import product_cases as products
from tilewright.stress.dice import BF16, E4M3, E5M2, FLOATS, FP16, Dice
from tilewright.testing import (
    Operands,
    Scheme,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.product_builders import SCALES
from tilewright.testing.product_oracle import ACTIVATIONS
from tilewright.testing.trials import Trial, product_trial


def _scheme(dice: Dice) -> Scheme:
    if dice.chance(0.4):
        return Scheme(dice.pick("mxfp4", "nvfp4"))
    group = dice.pick(32, 64, 128, -1)
    return Scheme("int4", group, dice.chance(0.5), dice.chance(0.3), dice.pick(*FLOATS))


def _operands(dice: Dice, scales: tuple[str, ...] = SCALES) -> Operands:
    """`scales` are those that 8-bit weights may have under a 16-bit input."""
    operands = Operands(
        dtype=dice.pick(BF16, FP16),
        device=dice.device,
        layouts=products.layouts(dice),
        index_dtype=dice.index_dtype(),
        seed=dice.seed(),
    )
    if dice.chance(0.6):
        return replace(operands, dtype=dice.pick(BF16, *FLOATS), scheme=_scheme(dice))
    return replace(
        operands,
        b_dtype=dice.pick(E4M3, E5M2, torch.int8),
        scales=(None, dice.pick("block", *scales)),
        scale_block=dice.pick(32, 128),
    )


def _product_operands(dice: Dice) -> Operands:
    operands = _operands(dice)
    if operands.scheme or dice.chance(0.7):
        return operands
    scales = (dice.pick("block", "block", "line"), "block")
    return replace(operands, dtype=E4M3, b_dtype=E4M3, scales=scales, scale_block=32)


def _depth(dice: Dice, operands: Operands, least: int, most: int) -> int:
    """A K that the weights' groups divide."""
    step = operands.scheme.group_size(2) if operands.scheme else 1
    return -(-(least + products.extent(dice, most)) // step) * step


def _width(dice: Dice) -> int:
    """An N. The fastest kernels need scales whose rows are aligned.

    The rule compares two largest errors, which says little unless there are many values.
    """
    n = 40 + products.extent(dice, 230)
    return n + -n % dice.pick(1, 32)


def narrow_gemm(dice: Dice) -> Trial:
    operands, batch = _product_operands(dice), dice.pick(None, None, None, 3)
    m = products.extent(dice, dice.pick(3, 3, 12, 130))
    n, k = _width(dice), _depth(dice, operands, 0, 400 if m > 12 else 4500)
    out_dtype = dice.pick(None, dice.pick(*FLOATS))
    problem = gemm_problem(m, n, k, operands, batch=batch, out_dtype=out_dtype)
    options = products.some_of(
        dice,
        {"alpha": dice.random.uniform(-2, 2)},
        {"bias": products.term(dice, dice.pick([n], [m, 1]))},
        {"c": products.term(dice, problem.out_shape), "beta": dice.random.uniform(-2, 2)},
        {"activation": dice.pick(*ACTIVATIONS)},
        products.norm(dice, k, operands.dtype) if operands.dtype in FLOATS else {},
    )
    if n % 2 == 0 and "c" not in options and dice.chance(0.5):
        options["gated"] = True
    return product_trial(problem.with_options(**options), products.out_layout(dice))


def narrow_grouped(dice: Dice) -> Trial:
    operands, (groups, most) = _product_operands(dice), dice.pick((12, 4), (4, 70))
    sizes = [products.extent(dice, most) * dice.chance(0.8) for _ in range(dice.between(1, groups))]
    n, k = _width(dice), _depth(dice, operands, 0, 270)
    options = products.some_of(dice, {"bias": products.term(dice, (len(sizes), n))})
    problem = grouped_problem(sizes, n, k, operands, padding=dice.pick(0, 1, 200), **options)
    return product_trial(problem, products.out_layout(dice))


def narrow_moe(dice: Dice) -> Trial:
    operands = _operands(dice, scales=("line",))
    tokens, experts = products.extent(dice, dice.pick(4, 40)), dice.between(1, 6)
    hidden, width = (_depth(dice, operands, 63, 200) for _ in range(2))
    options = products.expert_options(dice, experts, hidden, width, operands.dtype)
    if operands.scales[1] == "line" or dice.chance(0.5):
        options["weight_only"] = True
    build = expert_layer if dice.chance(0.5) else routed_layer
    layer = build(tokens, experts, dice.between(1, experts), hidden, width, operands, **options)
    return product_trial(layer, products.out_layout(dice))


def quantize_small_blocks(dice: Dice) -> Trial:
    return products.quantize(dice, sides=(1, 32, 32, 128, -1))


INDEXED = (narrow_grouped,)
DRAWS = (narrow_gemm, narrow_grouped, narrow_moe, quantize_small_blocks)
