"""Wrong values in index tensors raise on the CPU. On a GPU they do no harm outside the output."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from cases import build
from harness import each_operator

from tilewright.testing import Expectation, Spec
from tilewright.testing.memory import bits, guards_intact, poisoned

LARGEST = 2**31 - 1
LENGTHS = [(1, 900), (150, 300), (4, 40)]
NAMES = {
    "packed": ["cu_seqlens_q", "cu_seqlens_k"],
    "paged": ["cu_seqlens_q", "kv_lens", "block_table"],
}


def check_corruption(problem, name, place, value):
    indices = [index.clone() for index in problem.indices]
    indices[NAMES[problem.kind].index(name)][place] = value
    corrupt = replace(problem, indices=tuple(indices))
    expectation = Expectation(problem)

    def check(operator):
        out = poisoned(problem.out_shape, problem.q.dtype, problem.q.device)
        if problem.q.is_cpu:
            with pytest.raises(ValueError, match=name):
                corrupt.run(backend=operator, out=out)
            if not (bits(out) == -1).all():
                return "a refused call wrote to out"
        else:
            corrupt.run(backend=operator, out=out, return_lse=True)
        if not guards_intact(out):
            return "wrote outside of out"
        return expectation.fault(problem.run(backend=operator))

    each_operator(problem.operators(), f"{name}[{place}]={value} in {problem}", check)


@pytest.mark.parametrize(
    ("place", "value"), [(0, -5), (1, LARGEST), (2, -LARGEST), (2, 0), (3, 156), (3, LARGEST)]
)
def test_query_starts(device, ragged_kind, place, value):
    problem = build(ragged_kind, LENGTHS, Spec(device=device, kv_heads=1), causal=True)
    check_corruption(problem, "cu_seqlens_q", place, value)


@pytest.mark.parametrize(("place", "value"), [(0, -5), (1, LARGEST), (2, 3), (3, 1241), (3, 2**40)])
def test_key_starts(device, place, value):
    problem = build("packed", LENGTHS, Spec(device=device, index_dtype=torch.int64))
    check_corruption(problem, "cu_seqlens_k", place, value)


def test_starts_that_overlap_again_and_again(device, ragged_kind):
    """The requests then hold many times the rows that q has, which must not overrun a plan."""
    problem = build(ragged_kind, [(9, 40)] * 64, Spec(device=device, kv_heads=1))
    problem_rows = len(problem.q)
    zigzag = problem.indices[0].new_tensor([0, problem_rows] * 32 + [problem_rows])
    check_corruption(problem, "cu_seqlens_q", slice(None), zigzag)


@pytest.mark.paged
@pytest.mark.parametrize("request_number", [0, 1])
@pytest.mark.parametrize("value", [-1, 913, LARGEST, 2**32 + 5])
def test_kv_lens(device, value, request_number):
    problem = build("paged", LENGTHS, Spec(device=device, kv_heads=1, index_dtype=torch.int64))
    check_corruption(problem, "kv_lens", request_number, value)


@pytest.mark.paged
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("value", [-1, -LARGEST, 2000, LARGEST, 2**32])
def test_page_numbers(device, value, page_size):
    spec = Spec(device=device, kv_heads=1, index_dtype=torch.int64)
    problem = build("paged", LENGTHS, spec, page_size=page_size, pages=2000)
    check_corruption(problem, "block_table", (slice(None), 0), value)


@pytest.mark.gpu
@pytest.mark.paged
def test_tilewright_check_makes_a_gpu_raise_too():
    script = """
from tilewright.testing import Spec, paged_problem
problem = paged_problem([1], [40], Spec(device="cuda"))
problem.run()
problem.indices[2][0, 1] = 1000
try:
    problem.run()
except ValueError as error:
    print("refused:", error)
"""
    environment = os.environ | {"TILEWRIGHT_CHECK": "1"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "refused:" in result.stdout, result.stderr
    assert "block_table" in result.stdout
