"""A NaN or an infinity that plain torch would pass on shows in its rows, and spares the others."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP32, label
from not_finite import INF, NAN, check_rows
from product_cases import fill, operands

from tilewright.testing import gemm_problem
from tilewright.testing.memory import bits


@pytest.mark.parametrize("out_dtype", [BF16, E4M3, E5M2], ids=label)
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_in_a_gemm(device, value, activation, out_dtype):
    options = {"activation": activation, "out_dtype": out_dtype}
    problem = gemm_problem(20, 136, 128, operands(device), **options)
    check_rows(problem, lambda: fill(problem.a[7, 3], value), 7)


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float8_e8m0fnu], ids=label)
def test_in_a_block_scale(device, dtype):
    scale = torch.full((20, 2), 2.0**-6, device=device).to(dtype)
    problem = gemm_problem(20, 136, 256, operands(device, "e4m3-blocks"), activation="relu")
    check_rows(problem.with_options(a_scale=scale), lambda: bits(scale)[7, 1].fill_(-1), 7)
