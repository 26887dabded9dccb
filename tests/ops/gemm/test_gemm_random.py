"""Seeded mixtures of shapes, layouts, types and options."""

import pytest
from random_cases import verify_random_case

from tilewright.stress import product_cases


@pytest.mark.parametrize("seed", range(60))
def test_random_gemm(device, seed):
    verify_random_case(product_cases.gemm, seed, device)


@pytest.mark.parametrize("seed", range(30))
def test_random_grouped(device, seed):
    verify_random_case(product_cases.grouped, seed, device)


@pytest.mark.parametrize("seed", range(20))
def test_random_linear(device, seed):
    verify_random_case(product_cases.linear, seed, device)
