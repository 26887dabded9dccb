"""`--quick` leaves out only slow tests and, from a large selection, mixes of parameters."""

import itertools
from types import SimpleNamespace

from quick import quick_selection


class Item:
    def __init__(self, test, *marks, **parameters):
        self.nodeid, self.get_closest_marker = f"{test}[{parameters}]", marks.__contains__
        if parameters:
            self.callspec = SimpleNamespace(params=parameters)


def grid(test, side, *marks):
    return [Item(test, *marks, m=m, n=n) for m, n in itertools.product(range(side), repeat=2)]


def test_a_small_selection_loses_only_its_slow_tests():
    quick, slow = grid("a", 5), grid("b", 5, "slow")
    assert quick_selection(quick + slow) == quick
    assert quick_selection(slow) == slow


def test_a_large_selection_keeps_every_value_and_every_gpu_case():
    grids, others = [grid("a", 30), grid("b", 30)], [Item("c"), *grid("d", 30, "gpu", "slow")]
    kept = set(quick_selection([*grids[0], *grids[1], *others]))
    assert kept >= set(others)
    for cases in grids:
        assert len(kept & set(cases)) < 60
        for name in "mn":
            assert {item.callspec.params[name] for item in kept & set(cases)} == set(range(30))
