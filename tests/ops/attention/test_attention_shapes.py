"""Dims, lengths, head ratios and memory layouts, one at a time, so a failure names its cause."""

import random
from dataclasses import replace

import pytest
import torch
from cases import BF16, FP16, FP32, TUNED_DIMS, WIDE_DIMS, build, label, sized, spec_of
from harness import each_operator, operators_of, verify

from tilewright.testing import Expectation, Sample, Spec, dense_problem
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, guarded

EDGES = [1, *(edge + step for edge in (64, 128, 192, 256) for step in (-1, 0, 1))]
OTHER_DIMS = [(1, 1), (3, 5), (33, 33), (63, 65), (100, 100), (255, 255), (64, 128), (128, 64)]
OTHER_DIMS += [(8, 256), (256, 8), (264, 264), (320, 256), (64, 512), (575, 511), *WIDE_DIMS]

both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
tuned_dims = pytest.mark.parametrize("dims", TUNED_DIMS, ids=label)


@tuned_dims
@pytest.mark.parametrize("length", [64, 128, 512])
def test_plainest_case(device, dims, length):
    verify(dense_problem(1, length, length, spec_of(device, dims, heads=1, dtype=FP16)))


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_multiples_of_eight(device, kind, dim):
    spec = Spec(device=device, dim=dim, heads=2, kv_heads=1, dtype=[FP16, BF16][dim // 8 % 2])
    verify(build(kind, [(1, 200), (150, 290)], spec, causal=dim % 24 == 0))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("dims", OTHER_DIMS, ids=label)
def test_odd_unequal_and_wide_dims(device, kind, dims, dtype):
    spec = spec_of(device, dims, heads=2, kv_heads=1, dtype=dtype)
    verify(build(kind, [(1, 200), (70, 150)], spec, causal=True))


@both_masks
@tuned_dims
def test_dense_lengths_at_tile_edges(device, dims, causal):
    spec = spec_of(device, dims, heads=sized(device, cpu=1, gpu=3), dtype=FP16)
    for index, q_len in enumerate(EDGES):
        for kv_len in (q_len, EDGES[(5 * index + 7) % len(EDGES)]):
            verify(dense_problem(1, q_len, kv_len, spec, causal=causal))


@both_masks
@tuned_dims
def test_every_length_in_one_batch(device, ragged_kind, dims, causal):
    kv_lens = sized(device, cpu=[0, *EDGES, *EDGES[::-1]], gpu=range(400))
    lengths = [(EDGES[index % len(EDGES)], kv_len) for index, kv_len in enumerate(kv_lens)]
    verify(build(ragged_kind, lengths, spec_of(device, dims, heads=1), causal=causal))


@both_masks
@pytest.mark.parametrize("lengths", [(700, 1), (700, 130), (513, 256), (1, 1500)], ids=label)
def test_very_unequal_lengths(device, kind, lengths, causal):
    verify(build(kind, [lengths], Spec(device=device, heads=2, dim=64), causal=causal))


@pytest.mark.parametrize("q_len", [1, 5, 90])
@pytest.mark.parametrize("ratio", [1, 2, 3, 4, 7, 8, 16, 48])
def test_head_ratios(device, kind, ratio, q_len):
    spec = Spec(device=device, heads=2 * ratio, kv_heads=2, dim=sized(device, cpu=32, gpu=128))
    verify(build(kind, [(2, 33), (q_len, 140)], spec, causal=True))


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=label)
@pytest.mark.parametrize("layout", ALIGNED_LAYOUTS[1:] + AWKWARD_LAYOUTS)
def test_layouts(device, kind, layout, dtype):
    for affected in ("qkvo", "q", "k", "v", "o"):
        *layouts, out_layout = (layout if name in affected else "contiguous" for name in "qkvo")
        spec = Spec(device=device, kv_heads=2, dim=64, dtype=dtype, layouts=tuple(layouts))
        verify(build(kind, [(1, 40), (70, 140)], spec, causal=True), out_layout=out_layout)


@pytest.mark.parametrize("dimension", range(4))
def test_broadcast_inputs(device, dimension):
    problem = dense_problem(2, 70, 140, Spec(device=device, dim=64), causal=True)
    for name in "qkv":
        tensor = getattr(problem, name)
        verify(replace(problem, **{name: tensor.narrow(dimension, 0, 1).expand_as(tensor)}))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=label)
def test_strided_indices(device, ragged_kind, dtype):
    problem = build(ragged_kind, [(3, 40), (70, 140)], Spec(device=device, index_dtype=dtype))
    indices = tuple(guarded(index, "every_other_column") for index in problem.indices)
    verify(replace(problem, indices=indices))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_new_output_follows_the_order_of_q(device, kind, layout):
    spec = spec_of(device, (192, 128), layouts=(layout,) * 3)
    problem = build(kind, [(5, 20), (9, 30)], spec)
    verify(problem, out_layout=None, lse=False)
    out = problem.run()
    assert (out if layout == "contiguous" else out.transpose(-3, -2)).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)], ids=label)
def test_empty_dense_tensors(device, shape):
    problem = dense_problem(*shape, Spec(device=device))
    assert Expectation(problem).fault(*problem.run(return_lse=True)) is None


@pytest.mark.parametrize("padding", [1, 200])
@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 9), (0, 3)], [(3, 9), (130, 200)]], ids=str)
def test_padding_rows_are_zeros(device, ragged_kind, lengths, padding):
    sinks = torch.ones(4, device=device)
    verify(build(ragged_kind, lengths, Spec(device=device), padding=padding, sinks=sinks))


def test_no_requests_but_padding(device, ragged_kind):
    problem = build(ragged_kind, [(0, 0)], Spec(device=device), padding=3)
    verify(replace(problem, indices=tuple(index[:-1] for index in problem.indices)))


@both_masks
@tuned_dims
@pytest.mark.parametrize("lengths", [(40, 40), (260, 60), (450, 450)], ids=label)
def test_many_more_tiles_than_processors(device, kind, lengths, dims, causal):
    """A persistent kernel goes from tile to tile, of one block of keys or of several."""
    batch, heads = sized(device, cpu=(2, 2), gpu=(37 if lengths[0] < 100 else 13, 16))
    spec = spec_of(device, dims, heads=heads, kv_heads=heads // (1 + causal), dtype=FP16)
    shrink = [index % 3 * 17 for index in reversed(range(batch))]
    verify(build(kind, [(lengths[0] - by, lengths[1] - by) for by in shrink], spec, causal=causal))


@both_masks
@tuned_dims
def test_long_sequences(device, dims, causal):
    length, heads = sized(device, cpu=(1100, 1), gpu=(8200, 12))
    problem = dense_problem(1, length, length, spec_of(device, dims, heads=heads), causal=causal)
    verify(problem, sample=Sample.spread(problem, kv_heads=heads))


@both_masks
@pytest.mark.parametrize("count", [300, 1500])
def test_hundreds_of_short_or_empty_requests(device, ragged_kind, count, causal):
    count //= sized(device, cpu=5, gpu=1)
    draw = random.Random(count)
    choices = [0, 0, 0, 1, 1, 1, 2, 5, 17, sized(device, cpu=20, gpu=140)]
    lengths = [(draw.choice(choices), draw.choice(choices)) for _ in range(count)]
    spec = Spec(device=device, heads=4, kv_heads=2, dim=64)
    verify(build(ragged_kind, lengths, spec, causal=causal, padding=5))


def test_the_same_inputs_give_the_same_bits(device, kind):
    lengths = [(1, 3000), (130, 700)]
    problem = build(kind, lengths, Spec(device=device, kv_heads=1, dim=64), causal=True)

    def check(name):
        first, second = (problem.run(backend=name, return_lse=True) for _ in range(2))
        return None if all(map(torch.equal, first, second)) else "two runs differ"

    each_operator(operators_of(problem), problem, check)
