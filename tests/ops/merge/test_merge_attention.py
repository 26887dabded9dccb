"""Merging partial results gives what one call over all the keys gives."""

import math
from dataclasses import replace

import pytest
import torch
from cases import BF16, FP16, FP32, label, normal
from harness import record, verify_trial

import tilewright as tw
from tilewright.testing import Spec, dense_problem
from tilewright.testing.memory import (
    ALIGNED_LAYOUTS,
    AWKWARD_LAYOUTS,
    guarded,
)
from tilewright.testing.trials import merge_trial


def sides(shape, dtype, device):
    lse_shape = shape[:3] if len(shape) == 4 else shape[1::-1]
    return [
        part
        for seed in (1, 2)
        for part in (
            normal(shape, device, dtype, seed),
            4 * normal(lse_shape, device, FP32, seed + 2),
        )
    ]


def verify_merge(*parts):
    verify_trial(merge_trial(*parts))


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 70, 128), (70, 3, 64), (1, 1, 1, 1), (5, 5, 33), (9, 2, 512), (70_000, 1, 8)],
    ids=label,
)
def test_shapes_and_types(device, shape, dtype):
    verify_merge(*map(guarded, sides(shape, dtype, device)))


@pytest.mark.parametrize("layout", ALIGNED_LAYOUTS[1:] + AWKWARD_LAYOUTS)
def test_layouts(device, layout):
    parts = sides((2, 3, 21, 64), BF16, device)
    for index, part in enumerate(parts):
        verify_merge(*parts[:index], guarded(part, layout), *parts[index + 1 :])


def test_empty_sides_and_huge_weights(device):
    out_a, lse_a, out_b, lse_b = sides((1, 1, 6, 64), FP16, device)
    lse_a[0, 0] = torch.tensor([-math.inf, 1, -math.inf, 1e30, -3e38, 500])
    lse_b[0, 0] = torch.tensor([2, -math.inf, -math.inf, 1e30, 3e38, -500])
    out_a[lse_a.isneginf()] = math.nan
    out_b[lse_b.isneginf()] = math.inf
    verify_merge(out_a, lse_a, out_b, lse_b)
    out, lse = tw.merge_attention(out_a, lse_a, out_b, lse_b)
    assert out[0, 0, 2].eq(0).all()
    assert lse[0, 0, 2] == -math.inf


def test_no_rows(device):
    out, lse = tw.merge_attention(*sides((0, 3, 64), FP16, device))
    assert (out.shape, lse.shape) == ((0, 3, 64), (3, 0))


def test_two_halves_make_the_whole(device):
    whole = dense_problem(2, 40, 200, Spec(device=device, dtype=FP32, dim=64))
    halves = [
        replace(whole, k=whole.k[:, :, keys], v=whole.v[:, :, keys]).run(return_lse=True)
        for keys in (slice(77), slice(77, None))
    ]
    merged = tw.merge_attention(*halves[0], *halves[1])
    torch.testing.assert_close(merged, whole.run(return_lse=True), rtol=0, atol=5e-6)


def test_replay_with_new_values(device):
    parts = sides((9, 2, 64), FP32, device)
    replay = record(lambda: tw.merge_attention(*parts), device)
    parts[1].neg_()
    assert merge_trial(*parts).judge(*replay()) is None


@pytest.mark.parametrize(
    ("index", "name", "spoil"),
    [
        (2, "out_b", lambda tensor: tensor[1:]),
        (2, "out_b", lambda tensor: tensor.float()),
        (1, "lse_a", lambda tensor: tensor.T),
        (3, "lse_b", lambda tensor: tensor.half()),
    ],
)
def test_sides_that_do_not_match(device, index, name, spoil):
    parts = sides((9, 2, 64), FP16, device)
    parts[index] = spoil(parts[index])
    with pytest.raises(ValueError, match=name):
        tw.merge_attention(*parts)
