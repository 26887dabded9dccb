"""Seeded random mixtures of sizes, types, layouts and options, for dense and grouped products."""

import random

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, sized
from product_cases import INT8, LAYOUTS, TYPES, operands, term, verify

from tilewright.testing import gemm_problem, grouped_problem
from tilewright.testing.memory import AWKWARD_LAYOUTS
from tilewright.testing.problem import is_fp8
from tilewright.testing.product_builders import SCALES
from tilewright.testing.product_oracle import ACTIVATIONS

ANY_LAYOUT = ["contiguous", "pitched", "pitched_columns", *AWKWARD_LAYOUTS]


def extent(draw, most):
    """Half of them lie at the edge of a tile."""
    if draw.random() < 0.5:
        return draw.randint(1, most)
    step = draw.choice([16, 64, 128])
    return max(step * draw.randint(0, most // step) + draw.randint(-1, 1), 1)


def draw_operands(draw, device):
    """With the type and the layout of the output."""
    types = draw.choice([*TYPES, "bf16", "fp16", "e4m3-blocks"])
    dtype, fields = TYPES[types]["dtype"], {"seed": draw.randrange(1000)}
    if dtype == INT8 or ("scales" not in TYPES[types] and draw.random() < 0.4):
        fields["scales"] = tuple(draw.choices(SCALES if is_fp8(dtype) else SCALES[:3], k=2))
    fields["index_dtype"] = draw.choice([torch.int32, torch.int64])
    layouts, out_layout = draw.choice(["kk", "kk", *LAYOUTS]), "pitched"
    if draw.random() < 0.3:
        *layouts, out_layout = draw.choices(ANY_LAYOUT, k=3)
        layouts = tuple(layouts)
    out_dtype = draw.choice([BF16, BF16, FP16, FP16, FP32, FP32, E4M3, E5M2])
    return operands(device, types, layouts, **fields), out_dtype, out_layout


def draw_term(draw, problem, shape):
    layout = draw.choice(ANY_LAYOUT if len(shape) > 1 else ["contiguous", "misaligned"])
    return term(problem, shape, draw.choice([BF16, FP16, FP32]), layout, draw.randrange(1000))


@pytest.mark.parametrize("seed", range(60))
def test_dense(device, seed):
    draw = random.Random(seed)
    spec, out_dtype, out_layout = draw_operands(draw, device)
    m, n, k = (extent(draw, most) for most in sized(device, cpu=(130, 270, 400), gpu=(900,) * 3))
    if draw.random() < 0.2:
        m, k = m // 8 + 1, k * 8
    batch = draw.choice([None, None, None, 1, 3])
    problem = gemm_problem(m, n, k, spec, batch=batch, out_dtype=out_dtype)
    choices = [
        {"alpha": draw.uniform(-2, 2)},
        {"bias": draw_term(draw, problem, draw.choice([(n,), (m, 1)]))},
        {"c": draw_term(draw, problem, problem.out_shape), "beta": draw.uniform(-2, 2)},
        {"activation": draw.choice([*ACTIVATIONS])},
    ]
    for options in draw.sample(choices, draw.randint(0, len(choices))):
        problem = problem.with_options(**options)
    verify(problem, out_layout=out_layout)


@pytest.mark.parametrize("seed", range(30))
def test_grouped(device, seed):
    draw = random.Random(-seed)
    spec, out_dtype, out_layout = draw_operands(draw, device)
    groups, most = draw.choice(sized(device, cpu=[(12, 4), (4, 70)], gpu=[(70, 9), (9, 600)]))
    sizes = [extent(draw, most) * (draw.random() < 0.8) for _ in range(draw.randint(1, groups))]
    n, k = (extent(draw, sized(device, cpu=270, gpu=700)) for _ in range(2))
    padding = draw.choice([0, 1, 200])
    problem = grouped_problem(sizes, n, k, spec, padding=padding, out_dtype=out_dtype)
    if draw.random() < 0.5:
        problem = problem.with_options(bias=draw_term(draw, problem, (len(sizes), n)))
    verify(problem, out_layout=out_layout)
