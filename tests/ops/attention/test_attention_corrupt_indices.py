"""Wrong values in index tensors raise on the CPU. On a GPU, the rows that they touch are NaN."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP32, build, label
from harness import each_operator

from tilewright.testing import Expectation, Spec
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.memory import bits, guards_intact, poisoned

LARGEST = 2**31 - 1
LENGTHS = [(1, 900), (150, 300), (4, 40)]
NAMES = {
    "packed": ["cu_seqlens_q", "cu_seqlens_k"],
    "paged": ["cu_seqlens_q", "kv_lens", "block_table"],
}


def rows_of(problem, requests):
    """A mask over the packed rows. Request -1, and the one after the last, are padding."""
    rows = torch.arange(len(problem.q), device=problem.q.device)
    owners = torch.bucketize(rows, problem.indices[0].long(), right=True) - 1
    return torch.isin(owners, torch.tensor(list(requests), device=rows.device))


def check_corruption(problem, name, place, value, lost, at_risk=(), dtype=None):
    """The requests in `lost` must be NaN. Those `at_risk` may be. Every other row must be right."""
    indices = [index.clone() for index in problem.indices]
    indices[NAMES[problem.kind].index(name)][place] = value
    corrupt = replace(problem, indices=tuple(indices))
    expectation = Expectation(problem)
    must, may = rows_of(problem, lost), rows_of(problem, [*lost, *at_risk])

    def new_out():
        return poisoned(problem.out_shape, dtype or problem.q.dtype, problem.q.device)

    def check(operator):
        out = new_out()
        if problem.q.is_cpu:
            with pytest.raises(ValueError, match=name):
                corrupt.run(backend=operator, out=out)
            return None if (bits(out) == -1).all() else "a refused call wrote to out"
        bits(out).fill_(1)  # Finite, so that a row which is not written shows.
        _, lse = corrupt.run(backend=operator, out=out, return_lse=True)
        if not guards_intact(out):
            return "wrote outside of out"
        is_nan = out.float().isnan().all(dim=2) & lse.T.isnan()
        if not is_nan[must].all() or is_nan[~may].any():
            return f"rows {as_ranges(is_nan.any(dim=1).nonzero())} are NaN"
        # What is not NaN must be right, and so must the next call.
        right, right_lse = problem.run(backend=operator, out=new_out(), return_lse=True)
        mended = bits(right).where(is_nan[..., None], bits(out)).view(out.dtype)
        return expectation.fault(mended, right_lse.where(is_nan.T, lse))

    title = f"{name}[{place}]={value} in {problem}"
    each_operator(problem.operators(out=new_out()), title, check)


@pytest.mark.parametrize(
    ("place", "value", "at_risk"),
    [
        (0, -5, []),
        (1, LARGEST, []),
        (2, -LARGEST, []),
        (2, 0, [0]),
        (1, 153, [2]),
        (3, 158, []),
        (3, LARGEST, []),
    ],
)
def test_query_starts(device, ragged_kind, place, value, at_risk):
    problem = build(ragged_kind, LENGTHS, Spec(device=device, kv_heads=1), causal=True, padding=2)
    check_corruption(problem, "cu_seqlens_q", place, value, [place - 1, place], at_risk)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("requests", [8, 300])
@pytest.mark.parametrize("value", [0, 1700])
def test_query_starts_in_decode(device, ragged_kind, value, requests, dtype):
    spec = Spec(device=device, kv_heads=1, dim=64, dtype=dtype)
    problem = build(ragged_kind, [(1, 4000 // requests)] * requests, spec)
    check_corruption(problem, "cu_seqlens_q", 2, value, [1, 2], [0] if value == 0 else [])


@pytest.mark.parametrize(("place", "value"), [(0, -5), (1, LARGEST), (2, 3), (3, 1241), (3, 2**40)])
def test_key_starts(device, place, value):
    problem = build("packed", LENGTHS, Spec(device=device, index_dtype=torch.int64))
    at_risk = [0] if value == 3 else []
    check_corruption(problem, "cu_seqlens_k", place, value, [place - 1, place], at_risk)


def test_starts_that_overlap_again_and_again(device, ragged_kind):
    """The requests then hold many times the rows that q has, which must not overrun a plan."""
    problem = build(ragged_kind, [(9, 40)] * 64, Spec(device=device, kv_heads=1))
    problem_rows = len(problem.q)
    zigzag = problem.indices[0].new_tensor([0, problem_rows] * 32 + [problem_rows])
    check_corruption(problem, "cu_seqlens_q", slice(None), zigzag, range(64))


@pytest.mark.paged
@pytest.mark.parametrize("requests", [[0], [1], [0, 2]], ids=str)
@pytest.mark.parametrize("value", [-1, 913, LARGEST, 2**32 + 5])
def test_kv_lens(device, value, requests):
    problem = build("paged", LENGTHS, Spec(device=device, kv_heads=1, index_dtype=torch.int64))
    check_corruption(problem, "kv_lens", requests, value, requests)


@pytest.mark.paged
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("value", [-1, -LARGEST, 2000, LARGEST, 2**32])
def test_page_numbers(device, value, page_size):
    spec = Spec(device=device, kv_heads=1, index_dtype=torch.int64)
    problem = build("paged", LENGTHS, spec, page_size=page_size, pages=2000, causal=True)
    check_corruption(problem, "block_table", ([0, 2], 0), value, [0, 2])


@pytest.mark.paged
@pytest.mark.parametrize("column", [0, 77, 127])
@pytest.mark.parametrize(
    ("fields", "options", "dtype"),
    [
        ({}, {}, None),
        ({}, {"batch_invariant": True, "softcap": 30.0}, E4M3),
        ({}, {"cache_dtype": E4M3}, None),
        ({"dtype": FP32}, {}, None),
        ({"dim": 576, "value_dim": 512}, {"pool": "latent"}, None),
    ],
    ids=["plain", "fp8-out", "fp8-cache", "fp32", "latent"],
)
def test_one_bad_page_among_many(device, fields, options, dtype, column):
    spec = Spec(device=device, kv_heads=1, **fields)
    problem = build("paged", [(1, 300), (2, 2048), (1, 700)], spec, causal=True, **options)
    check_corruption(problem, "block_table", (1, column), -1, [1], dtype=dtype)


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
