"""Seeded mixtures of shapes, layouts, types and options, as `tilewright stress` draws them."""

import pytest
from harness import verify_trial

from tilewright.stress import attention_cases, product_cases
from tilewright.stress.dice import Dice

COUNTS = {
    attention_cases.dense: 80,
    attention_cases.packed: 80,
    attention_cases.paged: 80,
    attention_cases.cache_write: 10,
    attention_cases.merge: 10,
    product_cases.gemm: 60,
    product_cases.grouped: 30,
    product_cases.moe: 20,
    product_cases.quantize: 10,
}


def cases():
    for draw, count in COUNTS.items():
        paged = draw in (attention_cases.paged, attention_cases.cache_write)
        for seed in range(count):
            marks = [pytest.mark.paged] * paged
            yield pytest.param(draw, seed, id=f"{draw.__name__}-{seed}", marks=marks)


@pytest.mark.parametrize(("draw", "seed"), list(cases()))
def test_random_case(device, draw, seed):
    verify_trial(draw(Dice(f"{draw.__name__} {seed}", device)))
