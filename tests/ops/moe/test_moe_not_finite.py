"""A NaN or an infinity that plain torch would pass on shows in its rows, and spares the others."""

import pytest
from cases import BF16, E4M3, FP16, label
from not_finite import INF, NAN, check_rows
from product_cases import fill, operands

from tilewright.testing import expert_layer


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("name", ["x", "expert_weights"])
def test_in_an_expert_layer(device, name, value, dtype, fp8):
    weights = {"b_dtype": E4M3, "scales": (None, "block")} if fp8 else {}
    problem = expert_layer(9, 4, 2, 128, 128, operands(device, dtype=dtype, **weights))
    check_rows(problem, lambda: fill(getattr(problem, name)[7, 1], value), 7)
