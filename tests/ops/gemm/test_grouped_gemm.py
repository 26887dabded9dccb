"""`grouped_gemm`: any group sizes, the types and options of `gemm`, and offsets that are wrong."""

import random
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, sized
from execution import check_wrong_offsets
from harness import each_operator
from product_cases import (
    LAYOUTS,
    MAIN_TYPES,
    TYPES,
    fill,
    operands,
    operators_of,
    term,
    verify,
)

from tilewright.testing import Product, ProductExpectation, grouped_problem
from tilewright.testing.memory import AWKWARD_LAYOUTS, bits, guarded
from tilewright.testing.product_builders import SCALES
from tilewright.testing.trials import exact_fault

LARGEST = 2**31 - 1


def drawn(groups, most):
    draw = random.Random(groups)
    return [draw.randint(0, most) for _ in range(groups)]


SIZES = {
    "one group": [200],
    "one row each": [1] * 40,
    "empty at the ends": [0, 0, 0, 70, 0, 0],
    "every height": list(range(15, 280, 16)),
    "whole tiles": [256, 128, 64, 512],
    "odd tile counts": [128, 384, 16, 640, 48, 192, 768],  # A cluster must not straddle two groups.
    "one large among small": [1, 2, 3000, 0, 1, 65],
    "33 groups": drawn(33, 40),
    "1500 groups": drawn(1500, 3),
    "only the last of 5000": [0] * 4999 + [5],
}


def mixed(device):
    """Sizes, N and K with empty groups, and whole and partial tiles."""
    return sized(device, cpu=([3, 0, 17, 1], 136, 264), gpu=([70, 0, 300, 1, 129], 328, 392))


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("sizes", SIZES)
def test_group_sizes(device, sizes, types):
    n, k = sized(device, cpu=(8, 136), gpu=(72, 136) if len(SIZES[sizes]) > 99 else (328, 264))
    verify(grouped_problem(SIZES[sizes], n, k, operands(device, types), padding=len(sizes) % 3))


@pytest.mark.gpu
@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize(
    ("groups", "most", "n", "k"),
    [(64, 4, 1536, 512), (24, 500, 1160, 648), (3, 3000, 1024, 256), (4, 20, 192, 8192)],
)
def test_sizes_that_fill_a_gpu(groups, most, n, k, types):
    verify(grouped_problem(drawn(groups, most), n, k, operands("cuda", types), padding=300))


@pytest.mark.parametrize(
    ("types", "layouts"),
    [*((types, "kk") for types in TYPES), *((t, o) for t in MAIN_TYPES for o in [*LAYOUTS][1:])],
)
def test_types_and_layouts(device, types, layouts):
    verify(grouped_problem(*mixed(device), operands(device, types, layouts), padding=5))


@pytest.mark.parametrize("layout", ["transposed", *AWKWARD_LAYOUTS])
def test_awkward_layouts(device, layout):
    rows = "contiguous" if layout == "transposed" else layout
    problem = grouped_problem(*mixed(device), operands(device, layouts=(rows, layout)), padding=5)
    verify(problem, out_layout=rows)


@pytest.mark.parametrize("types", MAIN_TYPES)
def test_odd_sizes_with_no_padding(device, types):
    spec = operands(device, types, ("contiguous", "column_major"))
    verify(grouped_problem([5, 0, 70], 67, 257, spec), out_layout="contiguous")


@pytest.mark.parametrize(
    "scales", [*zip(SCALES, SCALES, strict=True), ("block", "line")], ids=label
)
def test_scales(device, scales):
    verify(grouped_problem(*mixed(device), operands(device, "e4m3", scales=scales)))


@pytest.mark.parametrize("out_dtype", [BF16, FP16, FP32, E4M3], ids=label)
@pytest.mark.parametrize("types", MAIN_TYPES)
def test_a_bias_for_each_group_and_none_past_the_last(device, types, out_dtype):
    spec = operands(device, types)
    problem = grouped_problem(*mixed(device), spec, padding=70, out_dtype=out_dtype)
    verify(problem.with_options(bias=term(problem, problem.b.shape[::2], BF16)))


def test_strided_64_bit_offsets_and_a_new_output(device):
    problem = grouped_problem(*mixed(device), operands(device, index_dtype=torch.int64), padding=5)
    offsets = guarded(problem.offsets, "every_other_column")
    verify(replace(problem, offsets=offsets), out_layout=None)


@pytest.mark.parametrize(
    ("sizes", "padding", "n", "k"),
    [([], 0, 8, 8), ([], 5, 8, 8), ([0, 0], 0, 8, 8), ([2, 3], 1, 0, 8), ([2, 3], 1, 8, 0)],
    ids=str,
)
def test_empty_tensors(device, sizes, padding, n, k):
    problem = grouped_problem(sizes, n, k, operands(device), padding=padding)
    verify(problem.with_options(bias=term(problem, (len(sizes), n))))


@pytest.mark.parametrize("types", ["bf16", "e4m3", "fp32"])
def test_empty_groups_do_not_hang(device, types):
    problem = grouped_problem([0, 1, 0, 0, 129, 0], 128, 64, operands(device, types))
    fill(problem.a, 1)
    fill(problem.b, torch.arange(1, 7)[:, None, None])
    verify(problem, known=torch.tensor([128] + [320] * 129, device=device)[:, None])
    problem.offsets.zero_()
    verify(problem, known=0)


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("padding", [56, 5000])
def test_rows_past_the_last_offset_are_zeros(device, types, padding):
    verify(grouped_problem([100, 100], 64, 64, operands(device, types), padding=padding))


def test_nan_stays_in_its_group(device):
    """A tile that runs past the end of its group loads the next group's rows."""
    problem = grouped_problem([5, 70, 0, 3], 72, 136, operands(device))
    bits(problem.a)[5:75] = bits(problem.b)[1:3] = -1
    expectation = ProductExpectation(problem, [*range(5), 75, 76, 77])
    each_operator(
        operators_of(problem), problem, lambda name: expectation.fault(problem.run(backend=name))
    )


def test_weights_of_more_than_2_to_the_31_values(device):
    # A CPU commits only the pages that are touched.
    b = torch.empty(129, 4096, 4096, dtype=BF16, device=device).mT
    b[0], b[-1] = 2, 1
    offsets = torch.tensor([1] * 128 + [2], dtype=torch.int32, device=device)
    problem = Product(torch.ones(2, 4096, dtype=BF16, device=device), b, offsets)
    wanted = torch.tensor([[8192], [4096]], device=device)
    each_operator(
        problem.operators(), problem, lambda name: exact_fault(problem.run(backend=name), wanted)
    )


@pytest.mark.parametrize(
    ("offsets", "lost"),
    [
        ([-5, 200, 250, 300], range(200)),
        ([100, 50, 250, 300], range(250)),
        ([100, 200, 150, 300], range(100, 300)),
        ([100, 200, 250, 311], range(250, 310)),
        ([LARGEST, -LARGEST, LARGEST, 0], range(310)),
        ([300, 0, 300, 0], range(310)),
        ([100, 2**32 + 200, 250, 300], range(100, 250)),
        ([100, *[200] * 40, -1, *[250] * 40, 300], range(200, 250)),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("types", [*MAIN_TYPES, "int8"])
def test_wrong_offsets(device, types, offsets, lost):
    index_dtype = torch.int64 if max(offsets) > LARGEST else torch.int32
    spec = operands(device, types, index_dtype=index_dtype)
    empty = [0] * ((len(offsets) - 3) // 2) if len(offsets) > 4 else []
    sizes = [100, 100, *empty[1:], 50, *empty, 50]
    check_wrong_offsets(grouped_problem(sizes, 72, 136, spec, padding=10), offsets, lost)
