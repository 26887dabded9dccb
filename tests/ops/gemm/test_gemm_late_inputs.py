"""Kernels set up, and prefetch, while their predecessor still runs. Here it changes inputs."""

import pytest
import torch
from late_inputs import check_with_late
from product_cases import operands

from tilewright.testing import (
    ProductExpectation,
    gemm_problem,
    grouped_problem,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("types", ["bf16", "e4m3-blocks"])
def test_a_grouped_gemm_goes_by_the_final_offsets(types):
    problem = grouped_problem([5, 0, 200, 31], 256, 512, operands("cuda", types))
    check_with_late(problem, problem.arguments[2], ProductExpectation(problem).fault)


@pytest.mark.parametrize("which", ["a", "b", "a_scale", "b_scale"])
@pytest.mark.parametrize("scales", ["block", "tensor"])
def test_a_gemm_goes_by_its_final_inputs(scales, which):
    problem = gemm_problem(200, 256, 512, operands("cuda", "e4m3", scales=(scales, scales)))
    tensor = ({"a": problem.a, "b": problem.b} | problem.options)[which]
    first_word = tensor.as_strided([4 // tensor.itemsize], [1]).view(torch.int32)
    check_with_late(problem, first_word, ProductExpectation(problem).fault)
