"""Random calls of `route`."""

from typing import Any

from tilewright.stress.dice import FLOATS, Dice
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.trials import Trial, route_trial


def route(dice: Dice) -> Trial:
    groups = dice.pick(1, 1, 8, dice.between(2, 50))
    size = dice.pick(1, 32, dice.between(2, 40), dice.between(1, 2048 // groups))
    top_groups = dice.between(1, groups)
    competing = top_groups * size
    top_k = dice.between(1, min(competing, dice.pick(8, 100)))
    options: dict[str, Any] = {
        "scoring": dice.pick("softmax", "sigmoid", "sqrtsoftplus"),
        "renormalize": dice.chance(0.7),
        "scale": dice.pick(1.0, 2.5),
    }
    if groups > 1:
        options |= {"groups": groups, "top_groups": top_groups}
    if dice.chance(0.5):
        options["bias"] = guarded(dice.normal((groups * size,), dice.pick(*FLOATS)) / 8)
    logits = dice.normal((dice.between(1, 40), groups * size), dice.pick(*FLOATS))
    layout = "contiguous" if dice.chance(0.6) else dice.pick("pitched", *AWKWARD_LAYOUTS)
    return route_trial(guarded(logits * dice.pick(1, 4), layout), top_k, **options)


INDEXED = ()
DRAWS = (route,)
