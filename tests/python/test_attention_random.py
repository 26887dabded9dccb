"""Seeded random shapes, layouts and options, all combined, against fp64."""

import math
import random

import pytest
import torch
from cases import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    TUNED_DIMS,
    WIDE_DIMS,
    build,
    normal,
    sized,
    spec_of,
    uniform,
)
from harness import verify

from tilewright.testing.builders import POOLS
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS


def draw_length(draw):
    near_edge = draw.choice([64, 128, 192, 256]) + draw.randint(-2, 2)
    return draw.choice([near_edge, near_edge, draw.randint(1, 16), draw.randint(1, 450)])


def draw_dims(draw):
    multiple, odd = 8 * draw.randint(1, 32), (draw.randint(1, 300), draw.randint(1, 300))
    return draw.choice([*TUNED_DIMS * 2, *[(multiple, multiple)] * 3, odd, draw.choice(WIDE_DIMS)])


def draw_options(draw, batch, heads, device, chance):
    slopes = draw.choice([(heads,), (batch, heads)])
    options = {
        "causal": True,
        "scale": draw.choice([0.03, 0.2, -0.1]),
        "window": (draw.choice([-1, 0, draw.randint(1, 300)]), draw.choice([-1, 0, 9, 130])),
        "softcap": draw.choice([1.5, 30.0]),
        "sinks": 3 * normal([heads], device, draw.choice([FP16, BF16, FP32])),
        "alibi_slopes": uniform(slopes, device, 0, draw.choice([0.02, 0.5])),
        "batch_invariant": True,
    }
    return {name: value for name, value in options.items() if draw.random() < chance}


def draw_mask(draw, shape, device):
    shape = [draw.choice([size, size, 1]) for size in shape]
    keep = uniform(shape, device, 0, 1) < draw.choice([0.05, 0.8])
    dtype = draw.choice([torch.bool, FP16, BF16, FP32])
    return keep if dtype == torch.bool else normal(shape, device, dtype).where(keep, -math.inf)


def draw_cache(draw, spec):
    options = {
        "page_size": draw.choice([1, 3, 16, 16, 32, 48, 64, 128, 256]),
        "pool": draw.choice(POOLS if spec.value_dim <= spec.dim else POOLS[:-1]),
        "cache_dtype": None if spec.dtype == FP32 else draw.choice([None, None, E4M3, E5M2]),
    }
    if draw.random() < 0.5:
        for name in ("q_scale", "k_scale", "v_scale", "out_scale"):
            by_head = uniform([spec.kv_heads], spec.device, 0.3, 1.5, seed=draw.randrange(99))
            options[name] = draw.choice([None, 0.75, by_head[:1], by_head])
    return options


@pytest.mark.parametrize("seed", range(80))
def test_random_problem(device, kind, seed):
    draw = random.Random(f"{kind}{seed}")
    ratio = draw.choice([1, 1, 2, 3, 4, 7, 8, 16, 48])
    kv_heads = draw.randint(1, 3 if ratio <= sized(device, cpu=2, gpu=16) else 1)
    awkward = draw.random() < 0.15
    *layouts, out_layout = draw.choices(ALIGNED_LAYOUTS + AWKWARD_LAYOUTS * awkward, k=4)
    spec = spec_of(
        device,
        draw_dims(draw),
        heads=ratio * kv_heads,
        kv_heads=kv_heads,
        dtype=draw.choice([FP16, FP16, FP16, BF16, BF16, BF16, FP32]),
        layouts=tuple(layouts),
        index_dtype=draw.choice([torch.int32, torch.int64]),
        deviation=draw.choice([0.5, 1, 1, 3]),
        seed=seed,
    )
    longest = sized(device, cpu=1000 // spec.heads, gpu=1000)
    lengths = [
        (min(draw_length(draw), longest), draw_length(draw))
        for _ in range(draw.randint(1, sized(device, cpu=2, gpu=4)))
    ]
    if kind != "dense":
        lengths += draw.sample([(0, 50), (7, 0), (1, 1100), (1, 1), (4, 600)], draw.randint(0, 3))
        draw.shuffle(lengths)

    chance = 1 if seed % 8 == 0 else 0.35
    options = draw_options(draw, len(lengths), spec.heads, device, chance)
    if kind != "dense":
        options["padding"] = draw.choice([0, 0, 3, 70])
    elif draw.random() < chance:
        options["mask"] = draw_mask(draw, (len(lengths), spec.heads, *lengths[-1]), device)
    if kind == "paged":
        options |= draw_cache(draw, spec)
    problem = build(kind, lengths, spec, **options)
    verify(problem, out_layout=draw.choice([None, out_layout]), lse=draw.random() < 0.7)
