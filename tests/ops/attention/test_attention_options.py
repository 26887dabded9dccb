"""Each option alone, at its ordinary and its extreme values."""

import math

import pytest
import torch
from cases import (
    BF16,
    FP16,
    FP32,
    FP64,
    TUNED_DIMS,
    assign,
    build,
    label,
    normal,
    set_first_column,
    sized,
    spec_of,
    uniform,
)
from harness import verify

from tilewright.testing import Spec, dense_problem
from tilewright.testing.memory import guarded

LENGTHS = [(1, 400), (4, 3), (150, 330)]
WINDOWS = [(0, 0), (1, 0), (127, 0), (128, -1), (-1, 5), (40, 70), (0, -1), (2**40, 2**40)]
MASK_TYPES = [torch.bool, FP16, BF16, FP32, FP64]


def small(device, **fields):
    return Spec(**{"device": device, "heads": 2, "kv_heads": 1, "dim": 64} | fields)


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=label)
@pytest.mark.parametrize("option", ["window", "softcap", "sinks", "alibi_slopes"])
def test_each_option_on_each_tuned_dim(device, kind, option, dims):
    values = {
        "window": (100, 20),
        "softcap": 2.0,
        "sinks": normal([2], device) + 5,
        "alibi_slopes": uniform([2], device, 0.01, 0.1),
    }
    spec = spec_of(device, dims, heads=2, kv_heads=1, dtype=FP16)
    verify(build(kind, LENGTHS, spec, **{option: values[option]}))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("window", WINDOWS, ids=label)
def test_windows(device, kind, window, causal):
    for last in ((300, 530), (400, 140)):
        verify(build(kind, [(1, 700), last], small(device, heads=1), window=window, causal=causal))


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30, 1.0, -30.0])
def test_scales(device, kind, scale, softcap):
    verify(build(kind, LENGTHS, small(device), scale=scale, softcap=softcap, causal=True))


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=label)
@pytest.mark.parametrize("softcap", [1.2e-38, 0.01, 50.0, 1e4, torch.finfo(FP32).max])
def test_softcaps(device, kind, softcap, dtype):
    verify(build(kind, LENGTHS, small(device, dtype=dtype, deviation=3), softcap=softcap))


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, FP64], ids=label)
def test_sinks_of_every_type_and_size(device, kind, dtype):
    limit = torch.finfo(FP32 if dtype == FP64 else dtype).max
    values = [0.0, 6.0, -3.0, 200.0, -200.0, limit, -limit, -math.inf]
    sinks = guarded(torch.tensor(values, dtype=dtype, device=device), "every_other_column")
    lengths = [(1, sized(device, cpu=500, gpu=5000)), (2, 0), (140, 100)]
    verify(build(kind, lengths, small(device, heads=8, kv_heads=2), sinks=sinks, causal=True))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=label)
def test_alibi(device, kind, shape, dtype, causal):
    slopes = uniform(shape, device, 0.5, 1) * torch.tensor([1, 0.02, 0, -0.05], device=device)
    spec = small(device, heads=4, kv_heads=2)
    verify(build(kind, LENGTHS, spec, alibi_slopes=slopes.to(dtype), causal=causal))


def random_mask(shape, dtype, device):
    keep = uniform(shape, device, 0, 1) < 0.7
    return keep if dtype == torch.bool else normal(shape, device, dtype).where(keep, -math.inf)


@pytest.mark.parametrize("dtype", MASK_TYPES, ids=label)
@pytest.mark.parametrize("axes", ["bhqk", "b1qk", "1hqk", "b11k", "bhq1", "1111", "qk", "k"])
def test_masks_broadcast(device, axes, dtype):
    for q_len, kv_len in ((140, 256), (70, 203)):
        sizes = {"b": 2, "h": 4, "q": q_len, "k": kv_len, "1": 1}
        mask = guarded(random_mask([sizes[axis] for axis in axes], dtype, device))
        verify(dense_problem(2, q_len, kv_len, small(device, heads=4, kv_heads=2), mask=mask))


@pytest.mark.parametrize("dtype", [torch.bool, BF16], ids=label)
@pytest.mark.parametrize("layout", ["misaligned", "odd_rows", "every_other_column", "column_major"])
def test_strided_masks(device, layout, dtype):
    mask = guarded(random_mask((1, 2, 140, 256), dtype, device), layout)
    verify(dense_problem(1, 140, 256, small(device), mask=mask, causal=True))


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=label)
@pytest.mark.parametrize("dtype", MASK_TYPES[:4], ids=label)
@pytest.mark.parametrize("hidden", ["lowest", "-inf"])
def test_masks_that_hide_whole_rows_and_blocks(device, hidden, dtype, dims):
    """A row of -inf sees nothing. A row of the lowest finite number is still a softmax."""
    keep = torch.ones(1, 1, 140, 450, dtype=torch.bool, device=device)
    keep[..., 0::4, :] = False
    keep[..., 1::4, :390] = False  # As left padding makes it.
    keep[..., 2::4, 20:] = False
    mask = keep
    if dtype != torch.bool:
        value = torch.finfo(dtype).min if hidden == "lowest" else -math.inf
        mask = torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, value)
    spec = spec_of(device, dims, heads=1, dtype=BF16 if dtype == torch.bool else dtype)
    verify(dense_problem(1, 140, 450, spec, mask=mask))


def runs_of_keys(shape, kv_len, device):
    """Masks whose every row sees one run of keys, which a kernel may take in place of the mask."""
    keys = torch.arange(kv_len, device=device)
    queries = keys[: shape[-1], None]
    requests = torch.arange(shape[0], device=device).view(-1, 1, 1, 1)
    first = uniform([*shape, 1], device, -100, kv_len)
    return {
        "padding": (keys >= 70 * requests) & (keys < kv_len - 3),
        "documents": (keys // 250 == queries // 250) & (keys <= queries),
        "scattered": (keys >= first) & (keys < first + uniform([*shape, 1], device, -30, 400, 1)),
        "nothing": keys < 0,
    }


@pytest.mark.parametrize("dims", TUNED_DIMS[:3], ids=label)
@pytest.mark.parametrize("dtype", [torch.bool, FP16], ids=label)
@pytest.mark.parametrize("kind", ["padding", "documents", "scattered", "nothing"])
def test_masks_of_runs_of_keys(device, kind, dtype, dims):
    q_len, kv_len = sized(device, cpu=(70, 272), gpu=(700, 1040))
    spec = spec_of(device, dims, heads=4, kv_heads=2, dtype=FP16)
    runs = runs_of_keys((2, 4, q_len), kv_len, device)[kind]
    holed = runs.expand(2, 1 if runs.dim() < 4 else -1, q_len, kv_len).clone()
    holed[1, :, -5, kv_len // 2 :: 7] ^= True  # The other tiles stay as they were.
    for keep, options in ((runs, {}), (runs, {"causal": True, "softcap": 5.0}), (holed, {})):
        mask = keep if dtype == torch.bool else keep.to(dtype).log()
        verify(dense_problem(2, q_len, kv_len, spec, mask=guarded(mask), **options))


@pytest.mark.parametrize("dims", TUNED_DIMS[:3], ids=label)
@pytest.mark.parametrize("dtype", [torch.bool, FP16], ids=label)
@pytest.mark.parametrize("kind", ["blocks", "shifted blocks", "first keys and a window"])
@pytest.mark.parametrize("lengths", [(1400, 1400), (300, 9001)], ids=label)
def test_masks_that_hide_whole_blocks_between_others(device, lengths, kind, dtype, dims):
    q_len, kv_len = sized(device, cpu=(lengths[0] // 20, lengths[1] // 4), gpu=lengths)
    keys = torch.arange(kv_len, device=device)
    positions = keys[-q_len:, None]
    keep = {
        "blocks": keys // 256 % 3 == positions // 256 % 3,
        "shifted blocks": ((keys + 350) // 400 % 3 == 1).expand(q_len, -1),
        "first keys and a window": (keys < 4) | (abs(keys - positions) < 300),
    }[kind].repeat(2, 1, 1, 1)
    keep[1, 0, -5, kv_len // 2] ^= True
    mask = keep if dtype == torch.bool else keep.to(dtype).log()
    if dtype != torch.bool:
        mask[1, 0, 3, kv_len // 3] = 9.0
    spec = spec_of(device, dims, heads=4, kv_heads=2, dtype=FP16)
    for options in ({}, {"causal": True, "softcap": 5.0}):
        verify(dense_problem(2, q_len, kv_len, spec, mask=guarded(mask), **options))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
def test_a_wide_mask_keeps_its_range_under_narrow_inputs(device, dtype):
    mask = torch.zeros(130, 300, device=device)
    mask[0::3] = torch.finfo(FP32).min
    mask[1::3, 200] = torch.finfo(FP32).max
    problem = dense_problem(1, 130, 300, small(device, dtype=dtype), mask=mask)
    assign(problem, "v", lambda index, _: index // 4)
    verify(problem, rows={0: 37.0, 1: 50.0, 129: 37.0})


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
@pytest.mark.parametrize("course", ["rising", "falling", "by_row"])
@pytest.mark.parametrize("step", [5, 20, 100, 10_000])
def test_logits_that_change_steeply_from_block_to_block(device, kind, step, course, dtype):
    """A softmax that lets its reference go stale must notice, for each row on its own."""
    directions = {"rising": [1.0], "falling": [-1.0], "by_row": [1.0, 0.0, -1.0, 0.0, 0.25]}[course]
    direction = torch.tensor(directions, device=device)
    for dims, causal in sized(
        device, cpu=[((64, 64), True)], gpu=zip(TUNED_DIMS, [1, 0, 1, 0], strict=True)
    ):
        spec = spec_of(device, dims, heads=2, kv_heads=1, dtype=dtype)
        problem = build(kind, [(1, 1500), (140, 700)], spec, causal=bool(causal))
        size = step * dims[0] ** 0.5 / 16
        set_first_column(
            problem, "q", lambda row, size=size: direction[row % len(direction)] * size
        )
        set_first_column(problem, "k", lambda key: key // 64 * 16.0)
        verify(problem)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
@pytest.mark.parametrize("shift", [-20_000, -690, -90, 90, 690, 20_000])
def test_logits_far_from_zero(device, kind, shift, dtype):
    problem = build(kind, LENGTHS, small(device, dtype=dtype), causal=True)
    set_first_column(problem, "q", lambda row: row * 0 + shift / 8)
    set_first_column(problem, "k", lambda key: key * 0 + 64.0)
    verify(problem)


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 1e4), (FP16, 1e-4), (BF16, 1e25)], ids=label)
def test_values_at_the_ends_of_their_range(device, kind, dtype, size):
    problem = build(kind, LENGTHS, small(device, dtype=dtype, deviation=2))
    assign(problem, "v", lambda _, old: old * size / 2)
    verify(problem)
