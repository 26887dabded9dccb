"""Seeded mixtures of shapes, layouts, types and options."""

import pytest
from random_cases import verify_random_case

from tilewright.stress import product_cases


@pytest.mark.parametrize("seed", range(20))
def test_random_moe(device, seed):
    verify_random_case(product_cases.moe, seed, device)


@pytest.mark.parametrize("seed", range(20))
def test_random_routed_moe(device, seed):
    verify_random_case(product_cases.routed_moe, seed, device)
