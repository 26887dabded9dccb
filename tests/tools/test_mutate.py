"""The table of deliberate faults must keep up with the kernels and with their tests."""

import re

import pytest

import mutate

FAULTS = mutate.read_faults(mutate.ROOT / "tools")


@pytest.mark.parametrize("number", FAULTS, ids=lambda number: FAULTS[number]["name"])
def test_a_fault_has_its_one_place_and_its_tests(number):
    (text,) = mutate.broken_sources({number: FAULTS[number]}).values()
    assert text.count(f"BROKEN({number})") == 1
    file, first_word = re.match(r'(\S+) -k "?(\w+)', FAULTS[number]["tests"]).groups()
    tests = re.findall(r"^def (test\w+)", (mutate.ROOT / "tests" / file).read_text(), re.M)
    assert any(first_word in name for name in tests)


@pytest.mark.parametrize("right", ["no such text", "const"])
def test_a_text_that_is_missing_or_repeated_is_refused(right):
    with pytest.raises(ValueError, match="must have it once"):
        mutate.broken_sources({1: FAULTS[1] | {"right": right}})
