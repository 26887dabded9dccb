"""A NaN or an infinity stays one in an fp8 cache."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, label
from not_finite import INF, NAN, finite

import tilewright as tw


@pytest.mark.paged
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("scale", [None, 2.0**-10])
def test_a_cache_write_keeps_it_and_saturates_numbers(device, scale, dtype):
    huge, largest = torch.finfo(BF16).max, torch.finfo(dtype).max
    k = torch.tensor([[[INF, -INF, NAN, huge, -huge]]], dtype=BF16, device=device)
    for name in [None, "reference"] if k.is_cpu else [None]:
        caches = torch.zeros(2, 1, 1, 1, 5, dtype=dtype, device=device)
        slots = torch.tensor([0], device=device)
        tw.write_kv_cache(k, k, *caches, slots, k_scale=scale, v_scale=scale, backend=name)
        assert not finite(caches)[..., :3].any()
        assert caches.float()[..., 3:].flatten().tolist() == [largest, -largest] * 2
