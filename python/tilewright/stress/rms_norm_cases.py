"""Random calls of `rms_norm`."""

from typing import Any

from torch import Tensor

from tilewright.stress.dice import FLOATS, Dice
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.rms_norm import rms_norm_trial
from tilewright.testing.trials import Trial


def rms_norm(dice: Dice) -> Trial:
    width = dice.pick(dice.between(1, 300), 64 * dice.between(1, 130), dice.between(16000, 40000))
    shape = [dice.between(1, 20), *dice.pick([], [dice.between(1, 5)]), width]
    usual = dice.pick(*FLOATS)

    def draw(*sizes: int) -> Tensor:
        return dice.normal(sizes, usual if dice.chance(0.8) else dice.pick(*FLOATS))

    def layout() -> str:
        return "contiguous" if dice.chance(0.6) else dice.pick("pitched", *AWKWARD_LAYOUTS)

    weight = guarded(draw(width)) if dice.chance(0.8) else None
    options: dict[str, Any] = {"eps": dice.pick(1e-6, 1e-5, 0.1)}
    if weight is not None and dice.chance(0.3):
        options["weight_offset"] = 1.0
    if dice.chance(0.5):
        options["residual"] = draw(*shape)
    return rms_norm_trial(guarded(draw(*shape), layout()), weight, layout=layout(), **options)


INDEXED = ()
DRAWS = (rms_norm,)
