"""A wrong index raises on the CPU. On a GPU its rows are NaN, and it stores nothing astray."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, FP32, label
from harness import each_operator

from tilewright.testing import Spec
from tilewright.testing.accuracy import as_ranges
from tilewright.testing.append_accuracy import AppendExpectation
from tilewright.testing.append_problem import append_problem
from tilewright.testing.memory import bits, poisoned, poisoned_allocations
from tilewright.testing.trials import stray_writes

LARGEST = 2**31 - 1
# Tokens 0, 1 to 3, 4, and 5 to 7, and then two of padding. The table spans 912 keys.
Q_LENS, KV_LENS = [1, 3, 1, 3], [900, 34, 300, 20]
NAMES = ["cu_seqlens_q", "kv_lens", "block_table"]


@pytest.fixture(params=[BF16, FP32], ids=label)
def problem(request, device):
    spec = Spec(device=device, kv_heads=2, dim=64, dtype=request.param, index_dtype=torch.int64)
    return append_problem(Q_LENS, KV_LENS, spec, turned=32, norms="qk", padding=2, pages=100)


def corrupted(problem, name, place, value):
    given = dict(zip(NAMES, problem.indices, strict=True)) | problem.options
    given[name] = given[name].clone()
    given[name][place] = value
    return replace(problem, indices=tuple(map(given.pop, NAMES)), options=given)


def check(problem, name, place, value, *, lost, at_risk=(), unstored=None, nan_keys=()):
    """Rows in `lost` must be NaN, and those `at_risk` may be. The others must be right.

    The tokens in `unstored`, by default all of those, must leave the caches alone. The keys of
    those in `nan_keys` must be NaN in the dims that turn.
    """
    corrupt, expectation = corrupted(problem, name, place, value), AppendExpectation(problem)
    rows, _, (pages, places) = problem.new_tokens()
    lost, at_risk = list(lost), list(at_risk)
    unstored = lost + at_risk if unstored is None else unstored
    before = [bits(cache).clone() for cache in problem.caches]

    def slots(tokens):
        chosen = torch.isin(rows, rows.new_tensor(list(tokens)))
        return pages[chosen], places[chosen]

    def refused(operator, out):
        with pytest.raises(ValueError, match=name):
            corrupt.run(backend=operator, out=out)
        intact = (bits(out) == -1).all() and all(
            map(torch.equal, map(bits, problem.caches), before)
        )
        return None if intact else "a refused call wrote something"

    def fault(operator):
        expectation.restore_caches()
        out = poisoned(problem.paged.out_shape, problem.q.dtype, problem.q.device)
        if out.is_cpu:
            return refused(operator, out)
        out.fill_(1)  # Finite, so that a row which is not written shows.
        with poisoned_allocations():
            _, lse = corrupt.run(backend=operator, out=out, return_lse=True)
        if stray := stray_writes({"out": out, "k": problem.caches[0], "v": problem.caches[1]}):
            return stray
        is_nan = out.isnan().all(dim=2) & lse.T.isnan()
        allowed = torch.zeros_like(is_nan)
        allowed[lost + at_risk] = True
        if not is_nan[lost].all() or (is_nan & ~allowed).any():
            return f"rows {as_ranges(is_nan.any(dim=1).nonzero())} are NaN"
        stored = [cache.clone() for cache in problem.caches]
        if any((bits(cache)[slots(unstored)] != -1).any() for cache in stored):
            return "a token of a wrong request was stored"
        if not stored[0][slots(nan_keys)][..., :32].isnan().all():
            return "a key with a wrong position is not NaN"

        # The next call must be right. With its values where these are lost, so must these be.
        expectation.restore_caches()
        right, right_lse = problem.run(backend=operator, return_lse=True)
        stored[0][(*slots(nan_keys), ..., slice(32))] = problem.caches[0][slots(nan_keys)][..., :32]
        for cache, values in zip(problem.caches, stored, strict=True):
            values[slots(unstored)] = cache[slots(unstored)]
            bits(cache).copy_(bits(values))
        return expectation.fault(
            right.where(is_nan[..., None], out), right_lse.where(is_nan.T, lse)
        )

    each_operator(problem.operators(), f"{name}[{place}]={value} in {problem}", fault)


@pytest.mark.parametrize(
    ("place", "value", "lost", "at_risk"),
    [
        (0, -5, [0], []),
        (1, LARGEST, range(4), []),
        (2, -LARGEST, range(1, 5), []),
        (2, 2**32 + 4, range(1, 5), []),
        (2, 0, range(1, 5), [0]),
        (2, 6, range(1, 5), range(5, 8)),
        (4, 11, range(5, 10), []),
    ],
)
def test_query_starts(problem, place, value, lost, at_risk):
    check(problem, "cu_seqlens_q", place, value, lost=lost, at_risk=at_risk)


def test_several_wrong_query_starts(problem):
    check(problem, "cu_seqlens_q", [0, 3], -1, lost=range(10))


def test_a_wrong_query_start_in_a_large_batch(device):
    problem = append_problem([1] * 200, [9] * 200, Spec(device=device, heads=1, dim=64))
    check(problem, "cu_seqlens_q", 150, 900, lost=[149, 150])


@pytest.mark.parametrize("value", [-1, 0, 2, 913, LARGEST, 2**32 + 34, -(2**63)])
def test_kv_lens(problem, value):
    check(problem, "kv_lens", 1, value, lost=[1, 2, 3])


def test_a_length_of_zero_in_decode(problem):
    check(problem, "kv_lens", 2, 0, lost=[4])


def test_a_short_length_where_q_needs_no_copy(device):
    problem = append_problem(Q_LENS, KV_LENS, Spec(device=device, dim=64), turned=0)
    check(problem, "kv_lens", 3, 1, lost=[5, 6, 7])


@pytest.mark.parametrize("value", [-1, 100, LARGEST, 2**32])
@pytest.mark.parametrize(
    ("place", "lost", "at_risk", "unstored"),
    [((0, 56), [0], [], [0]), ((0, 20), [0], [], []), ((1, 2), [2, 3], [1], [2, 3])],
    ids=["new", "old", "second-of-two"],
)
def test_pages(problem, place, lost, at_risk, unstored, value):
    check(problem, "block_table", place, value, lost=lost, at_risk=at_risk, unstored=unstored)


@pytest.mark.parametrize("value", [-1, 903, 2**32, -(2**63)])
@pytest.mark.parametrize(("token", "lost"), [(0, [0]), (2, [2, 3])])
def test_positions(problem, token, lost, value):
    check(problem, "positions", token, value, lost=lost, unstored=[], nan_keys=[token])
