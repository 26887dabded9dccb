"""Random calls of `append_attention`."""

from typing import Any

import torch

from tilewright.stress.attention_cases import draw_options, draw_page_size, draw_scales, draw_spec
from tilewright.stress.dice import E4M3, E5M2, FLOATS, FP32, Dice
from tilewright.testing.append_accuracy import append_trial
from tilewright.testing.append_problem import append_problem
from tilewright.testing.builders import POOLS, Spec
from tilewright.testing.trials import Trial


def _lengths(dice: Dice, heads: int) -> tuple[list[int], list[int]]:
    """A step of decode, of speculation, or with a prefill in it."""
    requests = dice.between(1, dice.sized(cpu=3, gpu=dice.pick(2, 8, 70)))
    q_lens = [1] + [dice.pick(1, 1, 1, 0, 3) for _ in range(requests - 1)]
    if dice.chance(0.3):
        q_lens[0] = dice.between(2, dice.sized(cpu=2 + 300 // heads, gpu=300))
    dice.random.shuffle(q_lens)
    longest = dice.pick(3, 70, dice.sized(cpu=300, gpu=3000 if requests <= 8 else 600))
    return q_lens, [q_len + dice.between(0, longest) for q_len in q_lens]


def _transform(dice: Dice, spec: Spec) -> dict[str, Any]:
    norms = dice.pick("", "", "qk", "qk", "q", "k")
    return {
        "turned": dice.pick(None, None, 0, spec.dim // 4 * 2, 2 * dice.between(0, spec.dim // 2)),
        "table_dtype": dice.pick(FP32, FP32, spec.dtype, dice.pick(*FLOATS, torch.float64)),
        "interleaved": dice.chance(0.3),
        "norms": norms,
        "norm_dtype": dice.pick(None, None, FP32, dice.pick(*FLOATS)),
        "norm_eps": dice.pick(1e-6, 0.1),
        "norm_offset": dice.pick(0.0, 1.0) if norms else 0.0,
    }


def append_attention(dice: Dice) -> Trial:
    spec = draw_spec(dice)
    q_lens, kv_lens = _lengths(dice, spec.heads)
    plain = dice.chance(0.4)  # As most models call it.
    problem = append_problem(
        q_lens,
        kv_lens,
        spec,
        page_size=draw_page_size(dice),
        pool=dice.pick(*POOLS[:-1]),
        cache_dtype=None if plain or spec.dtype == FP32 else dice.pick(None, E4M3, E5M2),
        padding=dice.pick(0, 0, 3),
        **_transform(dice, spec),
        **({} if plain else draw_options(dice, len(q_lens), spec.heads)),
        **({} if plain else draw_scales(dice, spec, "k", "v")),
    )
    return append_trial(problem, dice.pick(None, *spec.layouts), lse=dice.chance(0.7))


INDEXED = DRAWS = (append_attention,)
