"""Seeded mixtures of shapes, layouts, types and options."""

import pytest
from random_cases import verify_random_case

from tilewright.stress import product_cases


@pytest.mark.parametrize("seed", range(10))
def test_random_quantize(device, seed):
    verify_random_case(product_cases.quantize, seed, device)
