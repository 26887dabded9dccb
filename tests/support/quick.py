"""Chooses the tests that `pytest --quick` runs."""

import random

MOST_CASES = 500  # About a minute of one core.


def quick_selection(items):
    """Every GPU test. Of the others, the slow ones only if there is nothing else."""
    on_cpu = [item for item in items if not item.get_closest_marker("gpu")]
    kept = [item for item in on_cpu if not item.get_closest_marker("slow")] or on_cpu
    if len(kept) > MOST_CASES:
        kept = each_value_once(kept)
    left_out = set(on_cpu) - set(kept)
    return [item for item in items if item not in left_out]


def each_value_once(items):
    """Cases that give each test every value of each parameter, though not every mix of them."""
    seen, kept = set(), []
    for item in random.Random(0).sample(items, len(items)):
        test = item.nodeid.partition("[")[0]
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        values = {test, *((test, name, id(value)) for name, value in parameters.items())}
        if not values <= seen:
            seen |= values
            kept.append(item)
    return kept
