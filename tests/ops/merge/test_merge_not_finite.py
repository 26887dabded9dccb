"""A NaN or an infinity that plain torch would pass on shows in its rows, and spares the others."""

import pytest
import torch
from cases import normal
from not_finite import INF, NAN, spread_fault

import tilewright as tw


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("place", range(4), ids=["out_a", "lse_a", "out_b", "lse_b"])
def test_in_a_merge(device, place, value):
    parts = [normal((1, 2, 5, 16)[: 4 - i % 2], device, seed=i) for i in range(4)]
    clean, _ = tw.merge_attention(*parts)
    parts[place][0, 1, 3] = value
    rows = torch.arange(10, device=device).view(1, 2, 5) == 8
    assert spread_fault(tw.merge_attention(*parts)[0], clean, rows, rows) is None
