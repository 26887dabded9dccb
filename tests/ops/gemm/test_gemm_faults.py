"""Faults that other libraries' products have shipped, each with its right answer."""

import pytest
import torch
from cases import BF16, E8M0, FP32, label, sized
from harness import each_operator
from product_cases import (
    MAIN_TYPES,
    destination,
    fill,
    operands,
    operators_of,
    term,
    verify,
    with_scales_in,
)

from tilewright.testing import Product, ProductExpectation, gemm_problem, grouped_problem
from tilewright.testing.memory import AWKWARD_LAYOUTS
from tilewright.testing.trials import exact_fault

DENSE = ("contiguous", "column_major")


def ones(device, size, types="bf16", **options):
    problem = gemm_problem(*size, operands(device, types), **options)
    for tensor in (problem.a, problem.b, *filter(torch.is_tensor, problem.options.values())):
        fill(tensor, 1)
    return problem


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_values():
    problem = ones("cuda", (524_289, 4096, 64))
    out = torch.empty(problem.out_shape, dtype=BF16, device="cuda")
    ends = out.as_strided((2, 300, 4096), ((len(out) - 300) * 4096, 4096, 1))

    def check(name):
        ends.fill_(torch.nan)
        problem.run(backend=name, out=out)
        return exact_fault(ends.flatten(0, 1), 64)

    each_operator(problem.operators(out=out), problem, check)


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
def test_rows_more_than_2_to_the_31_values_apart(device, name):
    small = gemm_problem(9, 9, 64, operands(device))
    tensors = {"a": small.a, "b": small.b.T, "c": term(small, (9, 9), BF16)}
    tensors["out"] = destination(small)
    # A CPU commits only the pages that are touched.
    memory = torch.empty((1 << 31) + 4096, dtype=BF16, device=device)
    near = tensors[name]
    tensors[name] = memory.as_strided(near.shape, ((1 << 28) + 16, 1)).copy_(near)
    problem = Product(tensors["a"], tensors["b"].T, None, {"c": tensors["c"], "beta": 1.0})
    expectation, out = ProductExpectation(problem), tensors["out"]
    each_operator(
        operators_of(problem, out=out),
        problem,
        lambda name: expectation.fault(problem.run(backend=name, out=out.fill_(torch.nan))),
    )


@pytest.mark.parametrize("types", MAIN_TYPES)
@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS[:3])
@pytest.mark.parametrize("side", [0, 1])
def test_one_awkward_operand(device, side, layout, types):
    layouts = (layout, DENSE[1]) if side == 0 else (DENSE[0], layout)
    size = sized(device, cpu=(20, 48, 144), gpu=(144, 272, 400))
    verify(gemm_problem(*size, operands(device, types, layouts)))


def test_a_shifted_bias_c_and_output(device):
    problem = gemm_problem(128, 128, 64, operands(device))
    bias, c = (term(problem, shape, BF16, "misaligned") for shape in ((128,), (128, 128)))
    verify(problem.with_options(bias=bias))
    verify(problem.with_options(c=c, beta=1.0))
    verify(problem, out_layout="misaligned")


@pytest.mark.parametrize("types", [*MAIN_TYPES, "fp32", "int8"])
@pytest.mark.parametrize("layouts", [DENSE, ("column_major", "contiguous")], ids=label)
@pytest.mark.parametrize("size", [(129, 257, 65), (35, 67, 4097)], ids=label)
def test_odd_sizes_with_no_padding(device, size, layouts, types):
    verify(gemm_problem(*size, operands(device, types, layouts)), out_layout="contiguous")


def test_beta_zero_does_not_read_c(device):
    problem = ones(device, (64, 64, 64))
    verify(problem.with_options(c=destination(problem), beta=0.0), known=64)


@pytest.mark.parametrize("types", ["bf16", "e4m3", "e4m3-blocks", "fp32"])
def test_no_terms_straight_after_some(device, types):
    before = ones(device, (70, 136, 64), types)
    empty = gemm_problem(70, 136, 0, operands(device, types), out_dtype=FP32, beta=2.0)
    c, bias = term(empty, (70, 136)), term(empty, (136,))
    empty = empty.with_options(c=c, bias=bias)

    def check(name):
        before.run(backend=name if name in before.operators() else None)
        return exact_fault(empty.run(backend=name, out=destination(empty)), 2 * c + bias)

    each_operator(operators_of(empty), empty, check)


@pytest.mark.parametrize("types", ["e4m3", "e4m3-lines", "e4m3-blocks"])
def test_fp8_sums_keep_their_low_bits(device, types):
    problem = ones(device, (3, 16, 16384), types, out_dtype=FP32)
    vector = torch.ones(16384)
    vector[0], vector[1:128] = 256, 0
    fill(problem.a, vector)
    fill(problem.b.T, vector)
    verify(problem, known=81792)


@pytest.mark.parametrize("types", ["bf16", "fp16", "e4m3"])
def test_the_parts_of_a_split_sum_keep_32_bits(device, types):
    problem = ones(device, (3, 64, 7168), types)
    row = torch.zeros(7168)
    row[0], row[1], row[-1] = 256, 1, -256
    fill(problem.a, row)
    verify(problem, known=1)


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp32", "e4m3", "e4m3-blocks"])
def test_no_operator_hangs(device, types):
    problem = ones(device, (128, 256, 512), types, out_dtype=FP32, beta=1.0)
    verify(problem.with_options(c=torch.ones(128, 256, device=device)), known=513)


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16), (E8M0, E8M0), (FP32, BF16), (E8M0, FP32)], ids=label
)
@pytest.mark.parametrize(
    ("scales", "k"), [("block", 1200), ("block", 128), ("line", 256), ("tensor", 256)]
)
def test_scales_as_checkpoints_store_them(device, scales, k, dtypes):
    spec = operands(device, "e4m3", scales=(scales, scales))
    rows = sized(device, cpu=5, gpu=200)
    verify(with_scales_in(gemm_problem(rows, 264, k, spec), *dtypes))
    verify(with_scales_in(grouped_problem([rows, 0, 3], 136, k, spec), *dtypes))


def test_the_ends_of_e8m0(device):
    problem = ones(device, (3, 16, 256), "e4m3-blocks", out_dtype=FP32)
    problem = with_scales_in(problem, E8M0)
    fill(problem.options["a_scale"], 2.0**-127)
    fill(problem.options["b_scale"], 2.0**127)
    verify(problem, known=256)
