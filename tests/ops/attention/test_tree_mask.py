"""`tree_mask`, which stands in for the causal rule among a request's last q_len keys."""

import math
import random

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, FP64, build, label, normal, ramp, sized, spec_of, uniform
from harness import each_operator, record, verify

from tilewright.testing import Expectation

pytestmark = pytest.mark.paged

# Trees that start at, end at and cross a KV block's edge; one with no prefix; one with fewer keys
# than queries; and one whose keys a GPU splits.
LENGTHS = [(16, 144), (1, 40), (0, 9), (7, 128), (40, 270), (13, 13), (6, 4), (9, 2100)]


def random_trees(problem, dtype=torch.bool, spare_columns=3):
    """Each query sees itself and its ancestors. What must be ignored holds True or NaN."""
    draw, requests = random.Random(0), problem.requests()
    width = max(request.q_len for request in requests) + spare_columns
    seen = torch.ones(len(problem.q), width, dtype=torch.bool)
    ignored = seen.clone()
    for start, q_len, *_ in requests:
        tree = torch.eye(q_len, dtype=torch.bool)
        for node in range(1, q_len):
            tree[node] |= tree[draw.randrange(node)]
        order = draw.sample(range(q_len), q_len)  # A parent may come after its child.
        seen[start : start + q_len, :q_len] = tree[order][:, order]
        ignored[start : start + q_len, :q_len] = False
    if dtype != torch.bool:
        seen = normal(seen.shape, "cpu", dtype).where(seen, -math.inf).where(~ignored, math.nan)
    return seen.to(problem.q.device)


def with_trees(lengths, spec, dtype=torch.bool, **options):
    problem = build("paged", lengths, spec, **{"causal": True, "padding": 2} | options)
    return problem.with_options(tree_mask=random_trees(problem, dtype))


def grouped(device, dims=(128, 128), **fields):
    return spec_of(device, dims, heads=sized(device, cpu=2, gpu=8), kv_heads=2, **fields)


def test_known_rows(device):
    """Keys 0 to 3 are the prefix, and 4 to 7 the tree. A row is the mean of the keys it sees."""
    rows = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 1, 1]]
    mask = torch.tensor(rows, dtype=torch.bool, device=device)
    problem = ramp("paged", [(4, 8), (2, 2)], device, causal=True, tree_mask=mask)
    verify(problem, rows=[10 / 5, 15 / 6, 13 / 5, 6 / 4, 1, 0])


@pytest.mark.parametrize(
    ("dims", "dtype", "options"),
    [
        ((64, 64), FP16, {}),
        ((128, 128), BF16, {"page_size": 64}),
        ((256, 256), BF16, {"page_size": 1}),
        ((192, 128), BF16, {}),
        ((128, 128), BF16, {"cache_dtype": E4M3, "k_scale": 0.7}),
        ((128, 128), E4M3, {"q_scale": 0.7}),
        ((576, 512), BF16, {"pool": "latent"}),
        ((576, 512), BF16, {"pool": "latent", "cache_dtype": E4M3}),
    ],
    ids=label,
)
def test_random_trees(device, dims, dtype, options):
    problem = with_trees(LENGTHS, grouped(device, dims, dtype=dtype), **options)
    verify(problem)
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert problem.operators()[0].startswith("hopper.")


@pytest.mark.parametrize("mask_dtype", [torch.bool, FP16, BF16, FP32, FP64], ids=label)
def test_each_type_of_mask_with_any_strides(device, mask_dtype):
    for dtype in (BF16, FP32):
        problem = with_trees(LENGTHS[:-1], grouped(device, (64, 64), dtype=dtype), mask_dtype)
        verify(problem.with_options(tree_mask=problem.options["tree_mask"].T.contiguous().T))


@pytest.mark.parametrize("mask_dtype", [torch.bool, FP32], ids=label)
def test_a_tree_of_several_tiles_and_kv_blocks(device, mask_dtype):
    verify(with_trees([(300, 450), (2, 30)], grouped(device), mask_dtype))


@pytest.mark.parametrize("mask_dtype", [torch.bool, FP32], ids=label)
def test_a_tree_across_the_edge_of_two_splits(device, mask_dtype):
    spec = grouped(device)
    verify(with_trees([(24, 1024 + 11)], spec, mask_dtype, sinks=normal([spec.heads], device)))


@pytest.mark.parametrize("left", [5, 150])
def test_with_every_other_option(device, left):
    spec = grouped(device)
    options = {"sinks": normal([spec.heads], device), "softcap": 1.5, "batch_invariant": True}
    options["alibi_slopes"] = uniform([spec.heads], device, 0, 0.2)
    verify(with_trees(LENGTHS, spec, FP32, window=(left, 0), **options))


def test_it_replaces_causal_and_the_right_side_of_a_window(device):
    problem = with_trees(LENGTHS[:2], grouped(device))
    for options in ({"causal": False}, {"causal": False, "window": (-1, 1)}):
        assert torch.equal(problem.run(**options), problem.run())


def test_a_replay_reads_a_new_mask(device):
    problem = with_trees(LENGTHS[:5], grouped(device))
    replay = record(lambda: problem.run(return_lse=True), device)
    problem.options["tree_mask"].logical_not_()
    assert Expectation(problem).fault(*replay()) is None


def test_compiled():
    problem = with_trees(LENGTHS[:2], grouped(torch.device("cpu")))
    call = torch.compile(problem.call, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(call(*problem.arguments, **problem.options), problem.run())


@pytest.mark.parametrize(("requests", "width"), [(1, 4), (150, 4), (1, 0)])
def test_a_request_with_more_queries_than_columns(device, requests, width):
    lengths = [(4, 40)] * requests + [(5, 1100)] + [(2, 40)] * requests
    problem = with_trees(lengths, grouped(device, (64, 64)))
    narrow = problem.options["tree_mask"][:, :width].contiguous()
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"tree_mask has {width} columns"):
            problem.run(tree_mask=narrow)
        return
    lost = torch.tensor([q_len > width for q_len, _ in lengths for _ in range(q_len)] + [False] * 2)
    lost, expectation = lost.to(device), Expectation(problem)

    def check(name):
        out, lse = problem.run(backend=name, tree_mask=narrow, return_lse=True)
        if not (out[lost].isnan().all() and lse[:, lost].isnan().all()):
            return "the rows of a request that is too long are not all NaN"
        right, right_lse = problem.run(backend=name, return_lse=True)
        out[lost], lse[:, lost] = right[lost], right_lse[:, lost]
        return expectation.fault(out, lse)

    each_operator(problem.operators(), problem, check)
