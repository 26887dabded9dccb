"""A NaN or an infinity stays one, and spoils no other value of its block."""

import pytest
import torch
from cases import E4M3, E5M2, label
from not_finite import INF, NAN, finite

import tilewright as tw
from tilewright.testing.invocation import PlainCall


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (-1, -1)], ids=label)
def test_quantize_keeps_it(device, block, dtype):
    x = torch.tensor([[INF, 1, 0.5, -INF, NAN]], device=device)
    problem = PlainCall(tw.quantize, (x,), {"block": block, "dtype": dtype})
    for name in [None, "reference"] if x.is_cpu else [None]:
        values, scale = problem.run(backend=name)
        restored = values.float() * scale
        assert finite(restored).equal(finite(x))
        torch.testing.assert_close(restored[0, 1:3], x[0, 1:3])
