"""Kernels set up, and prefetch, while their predecessor still runs. Here it changes inputs."""

import pytest
from late_inputs import check_with_late

from tilewright.testing import (
    Expectation,
    Spec,
    packed_problem,
    paged_problem,
)

pytestmark = pytest.mark.gpu

SPEC = {"heads": 8, "kv_heads": 2, "device": "cuda"}


@pytest.mark.parametrize("which", [0, 1], ids=["queries", "keys"])
@pytest.mark.parametrize("build", [packed_problem, paged_problem], ids=["packed", "paged"])
def test_attention_goes_by_the_final_lengths(build, which):
    problem = build([1, 70, 3], [5000, 300, 900], Spec(**SPEC), causal=True)
    expectation = Expectation(problem)
    indices = problem.indices[which]
    check_with_late(problem, indices, lambda r: expectation.fault(*r), return_lse=True)
