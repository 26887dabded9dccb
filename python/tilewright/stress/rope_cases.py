"""Random calls of `rope`."""

import torch

from tilewright.stress.dice import FLOATS, Dice
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, guarded
from tilewright.testing.rope import rope_table, rope_trial
from tilewright.testing.trials import Trial


def rope(dice: Dice) -> Trial:
    turned = dice.pick(2 * dice.between(1, 150), 64, 128)
    offset = dice.pick(0, 0, 128, dice.between(1, 20))
    dim = offset + turned + dice.pick(0, 0, 64, dice.between(1, 20))
    tokens, rows, dtype = dice.between(1, 70), dice.between(1, 300), dice.pick(*FLOATS)
    q, k = (dice.normal((tokens, dice.between(1, 9), dim), dtype) for _ in range(2))
    positions = dice.uniform((tokens,), 0, rows).to(dice.index_dtype()).clamp_max(rows - 1)
    table = rope_table(rows, turned).to(dice.device, dice.pick(dtype, *FLOATS, torch.float64))
    return rope_trial(
        q,
        k if dice.chance(0.8) else None,
        guarded(positions),
        guarded(table, "contiguous" if dice.chance(0.7) else dice.pick(*AWKWARD_LAYOUTS)),
        layout=dice.pick(*(ALIGNED_LAYOUTS if dice.chance(0.7) else AWKWARD_LAYOUTS)),
        interleaved=dice.chance(0.5),
        offset=offset,
    )


INDEXED = DRAWS = (rope,)
