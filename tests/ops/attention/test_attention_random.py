"""Seeded mixtures of shapes, layouts, types and options."""

import pytest
from random_cases import verify_random_case

from tilewright.stress import attention_cases


@pytest.mark.parametrize("seed", range(80))
def test_random_dense(device, seed):
    verify_random_case(attention_cases.dense, seed, device)


@pytest.mark.parametrize("seed", range(20))
def test_random_usual(device, seed):
    verify_random_case(attention_cases.usual, seed, device)


@pytest.mark.parametrize("seed", range(80))
def test_random_packed(device, seed):
    verify_random_case(attention_cases.packed, seed, device)


@pytest.mark.paged
@pytest.mark.parametrize("seed", range(80))
def test_random_paged(device, seed):
    verify_random_case(attention_cases.paged, seed, device)
