"""Seeded mixtures of shapes, layouts, types and options."""

import pytest
from random_cases import verify_random_case

from tilewright.stress import attention_cases


@pytest.mark.paged
@pytest.mark.parametrize("seed", range(10))
def test_random_cache_write(device, seed):
    verify_random_case(attention_cases.cache_write, seed, device)
