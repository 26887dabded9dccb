"""Random mixtures of shapes, layouts, types and options, for attention and its two helpers."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.stress.dice import BF16, E4M3, E5M2, FLOATS, FP16, FP32, Dice
from tilewright.testing import Spec, dense_problem, packed_problem, paged_problem
from tilewright.testing.builders import POOLS
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, guarded
from tilewright.testing.trials import Trial, attention_trial, cache_write_trial, merge_trial

_USUAL_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))
_WIDE_DIMS = ((512, 512), (576, 512))
_EDGE_REQUESTS = ((0, 50), (7, 0), (1, 1100), (1, 1), (4, 600))


def _length(dice: Dice) -> int:
    near_edge = dice.pick(64, 128, 192, 256) + dice.between(-2, 2)
    return dice.pick(near_edge, near_edge, dice.between(1, 16), dice.between(1, 450))


def draw_spec(dice: Dice) -> Spec:
    multiple, odd = 8 * dice.between(1, 32), (dice.between(1, 300), dice.between(1, 300))
    dims = dice.pick(*_USUAL_DIMS * 2, *[(multiple, multiple)] * 3, odd, dice.pick(*_WIDE_DIMS))
    ratio = dice.pick(1, 1, 2, 3, 4, 7, 8, 16, 48)
    kv_heads = dice.between(1, 3 if ratio <= dice.sized(cpu=2, gpu=16) else 1)
    layouts = ALIGNED_LAYOUTS + AWKWARD_LAYOUTS * dice.chance(0.15)
    return Spec(
        heads=ratio * kv_heads,
        kv_heads=kv_heads,
        dim=dims[0],
        value_dim=dims[1],
        dtype=dice.pick(*(FP16, BF16) * 3, FP32),
        device=dice.device,
        layouts=(dice.pick(*layouts), dice.pick(*layouts), dice.pick(*layouts)),
        index_dtype=dice.index_dtype(),
        deviation=dice.pick(0.5, 1, 1, 3),
        seed=dice.seed(),
    )


def _lengths(dice: Dice, heads: int, *, ragged: bool) -> tuple[list[int], list[int]]:
    longest = dice.sized(cpu=1000 // heads, gpu=1000)
    count = dice.between(1, dice.sized(cpu=2, gpu=4))
    requests = [(min(_length(dice), longest), _length(dice)) for _ in range(count)]
    if ragged:
        requests += dice.random.sample(_EDGE_REQUESTS, dice.between(0, 3))
        dice.random.shuffle(requests)
    return [q_len for q_len, _ in requests], [kv_len for _, kv_len in requests]


def draw_options(dice: Dice, batch: int, heads: int) -> dict[str, Any]:
    options = {
        "causal": True,
        "scale": dice.pick(0.03, 0.2, -0.1),
        "window": (dice.pick(-1, 0, dice.between(1, 300)), dice.pick(-1, 0, 9, 130)),
        "softcap": dice.pick(1.5, 30.0),
        "sinks": 3 * dice.normal([heads], dice.pick(*FLOATS)),
        "alibi_slopes": dice.uniform(dice.pick([heads], [batch, heads]), 0, dice.pick(0.02, 0.5)),
        "batch_invariant": True,
    }
    chance = 1 if dice.chance(1 / 8) else 0.35
    return {"causal": False} | {k: v for k, v in options.items() if dice.chance(chance)}


def _mask(dice: Dice, shape: list[int]) -> Tensor:
    keep = dice.uniform(shape, 0, 1) < dice.pick(0.05, 0.8)
    dtype = dice.pick(torch.bool, *FLOATS)
    return keep if dtype == torch.bool else dice.normal(shape, dtype).where(keep, -math.inf)


def draw_scales(dice: Dice, spec: Spec, *names: str) -> dict[str, Any]:
    def scale() -> Tensor | float | None:
        by_head = dice.uniform([spec.kv_heads or spec.heads], 0.3, 1.5)
        choices: list[Tensor | float | None] = [None, 0.75, by_head[:1], by_head]
        return dice.pick(*choices)

    return {f"{name}_scale": scale() for name in names} if dice.chance(0.5) else {}


def _quantised(dice: Dice, spec: Spec) -> tuple[Spec, dict[str, Any]]:
    """Now and then, scales for a dense or packed call, and most often e4m3 with them."""
    if not dice.chance(0.25):
        return spec, {}
    dtype = dice.pick(E4M3, E4M3, spec.dtype)
    return replace(spec, dtype=dtype), draw_scales(dice, spec, "q", "k", "v")


def draw_page_size(dice: Dice) -> int:
    return dice.pick(1, 3, 16, 16, 32, 48, 64, 128, 256)


def _destination(dice: Dice, spec: Spec) -> dict[str, Any]:
    layout = dice.pick(None, None, *ALIGNED_LAYOUTS, dice.pick(*spec.layouts))
    return {"out_layout": layout, "lse": dice.chance(0.7)}


def dense(dice: Dice) -> Trial:
    spec = draw_spec(dice)
    q_lens, kv_lens = _lengths(dice, spec.heads, ragged=False)
    options = draw_options(dice, len(q_lens), spec.heads)
    if dice.chance(0.35):
        whole = [len(q_lens), spec.heads, q_lens[0], kv_lens[0]]
        options["mask"] = _mask(dice, [dice.pick(size, size, 1) for size in whole])
    spec, scales = _quantised(dice, spec)
    problem = dense_problem(len(q_lens), q_lens[0], kv_lens[0], spec, **options, **scales)
    return attention_trial(problem, **_destination(dice, spec))


def usual(dice: Dice) -> Trial:
    """Dense attention as most models call it. The narrowest kernels take little else."""
    dim = dice.pick(64, 128)
    q, kv = (dice.pick(*ALIGNED_LAYOUTS) for _ in range(2))
    spec = replace(
        draw_spec(dice), dim=dim, value_dim=dim, dtype=dice.pick(FP16, BF16), layouts=(q, kv, kv)
    )
    q_lens, kv_lens = _lengths(dice, spec.heads, ragged=False)
    options = draw_options(dice, len(q_lens), spec.heads)
    for rare in ("softcap", "alibi_slopes", "batch_invariant"):
        options.pop(rare, None)
    problem = dense_problem(len(q_lens), q_lens[0], kv_lens[0], spec, **options)
    return attention_trial(problem, **_destination(dice, spec))


def packed(dice: Dice) -> Trial:
    spec = draw_spec(dice)
    lengths = _lengths(dice, spec.heads, ragged=True)
    options = draw_options(dice, len(lengths[0]), spec.heads)
    spec, scales = _quantised(dice, spec)
    options.update(scales)
    problem = packed_problem(*lengths, spec, padding=dice.pick(0, 0, 3, 70), **options)
    return attention_trial(problem, **_destination(dice, spec))


def paged(dice: Dice) -> Trial:
    spec = draw_spec(dice)
    q_lens, kv_lens = _lengths(dice, spec.heads, ragged=True)
    problem = paged_problem(
        q_lens,
        kv_lens,
        spec,
        page_size=draw_page_size(dice),
        pool=dice.pick(*POOLS if (spec.value_dim or 0) <= spec.dim else POOLS[:-1]),
        cache_dtype=None if spec.dtype == FP32 else dice.pick(None, None, E4M3, E5M2),
        padding=dice.pick(0, 0, 3, 70),
        **draw_options(dice, len(q_lens), spec.heads),
        **draw_scales(dice, spec, "q", "k", "v", "out"),
    )
    if dice.chance(0.3):
        width = max(q_lens) + dice.pick(0, 0, 1, 40)
        problem = problem.with_options(tree_mask=_mask(dice, [len(problem.q), width]))
    return attention_trial(problem, **_destination(dice, spec))


def cache_write(dice: Dice) -> Trial:
    spec = draw_spec(dice)
    pages, page_size = dice.between(1, 12), draw_page_size(dice)
    empty = paged_problem(
        [0],
        [0],
        replace(spec, dtype=dice.pick(*FLOATS, E4M3, E5M2)),
        pages=pages,
        page_size=page_size,
        pool=dice.pick(*POOLS[:-1]),
    )
    free = [*range(pages * page_size), -1, -1, -7]
    slots = dice.random.sample(free, dice.between(1, min(len(free), 200)))
    k, v = (
        guarded(dice.normal((len(slots), *cache.shape[2:]), spec.dtype), spec.layouts[0])
        for cache in (empty.k, empty.v)
    )
    indices = torch.tensor(slots, dtype=spec.index_dtype, device=dice.device)
    return cache_write_trial(k, v, indices, (empty.k, empty.v), **draw_scales(dice, spec, "k", "v"))


def merge(dice: Dice) -> Trial:
    spec, rows = draw_spec(dice), _length(dice)
    heads, dim = min(spec.heads, 8), min(spec.dim, 512)
    shape, lse_shape = dice.pick(
        ([2, heads, rows, dim], [2, heads, rows]), ([rows, heads, dim], [heads, rows])
    )
    parts = []
    for layout in spec.layouts[:2]:
        lse = (4 * dice.normal(lse_shape)).where(dice.uniform(lse_shape, 0, 1) < 0.8, -math.inf)
        parts += [guarded(dice.normal(shape, spec.dtype), layout), guarded(lse)]
    return merge_trial(*parts)


INDEXED = (packed, paged, cache_write)
# The calls with the most kernels come up more than once.
DRAWS = (*INDEXED, dense, merge, paged, dense, usual)
