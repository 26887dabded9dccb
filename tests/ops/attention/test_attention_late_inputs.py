"""Kernels set up, and prefetch, while their predecessor still runs. Here it changes inputs."""

import pytest
import torch
from harness import each_operator
from product_cases import operands

from tilewright.testing import (
    Expectation,
    ProductExpectation,
    Spec,
    gemm_problem,
    grouped_problem,
    packed_problem,
    paged_problem,
)

pytestmark = pytest.mark.gpu

SPEC = {"heads": 8, "kv_heads": 2, "device": "cuda"}


@pytest.fixture(scope="module")
def write_late():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels overlap only from sm_90")
    return pytest.importorskip("late_copy").late_copy


def check_with_late(write_late, problem, indices, fault_of, **options):
    """Until the last moment, the indices hold half of their true values."""
    true = indices.clone()

    def check(name):
        for _ in range(2):  # A first call may be too slow to start early.
            indices.copy_(true // 2)
            write_late(indices, true)
            result = problem.run(backend=name, **options)
        return fault_of(result)

    each_operator(problem.operators(), problem, check)


@pytest.mark.parametrize("which", [0, 1], ids=["queries", "keys"])
@pytest.mark.parametrize("build", [packed_problem, paged_problem], ids=["packed", "paged"])
def test_attention_goes_by_the_final_lengths(write_late, build, which):
    problem = build([1, 70, 3], [5000, 300, 900], Spec(**SPEC), causal=True)
    expectation = Expectation(problem)
    indices = problem.indices[which]
    check_with_late(write_late, problem, indices, lambda r: expectation.fault(*r), return_lse=True)


@pytest.mark.parametrize("types", ["bf16", "e4m3-blocks"])
def test_a_grouped_product_goes_by_the_final_offsets(write_late, types):
    problem = grouped_problem([5, 0, 200, 31], 256, 512, operands("cuda", types))
    check_with_late(write_late, problem, problem.arguments[2], ProductExpectation(problem).fault)


@pytest.mark.parametrize("which", ["a", "b", "a_scale", "b_scale"])
@pytest.mark.parametrize("scales", ["block", "tensor"])
def test_a_product_goes_by_its_final_inputs(write_late, scales, which):
    problem = gemm_problem(200, 256, 512, operands("cuda", "e4m3", scales=(scales, scales)))
    tensor = ({"a": problem.a, "b": problem.b} | problem.options)[which]
    first_word = tensor.as_strided([4 // tensor.itemsize], [1]).view(torch.int32)
    check_with_late(write_late, problem, first_word, ProductExpectation(problem).fault)
