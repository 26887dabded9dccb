"""A bad argument to a GEMM raises an error that names it, and nothing is written."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, FP64
from product_cases import INT32, operands, with_norm
from refusals import (
    check_backward_raises,
    check_bad_value,
    check_overlapping_output,
    check_two_devices,
    refuses_then_works,
)

from tilewright.testing import gemm_problem, grouped_problem

M, N, K, GROUPS = 6, 136, 264, 3
PROBLEMS = {
    "gemm": lambda device: gemm_problem(M, N, K, operands(device)),
    "batch": lambda device: gemm_problem(M, N, K, operands(device), batch=3),
    "fp8": lambda device: gemm_problem(M, N, K, operands(device, "e4m3-blocks")),
    "int8": lambda device: gemm_problem(M, N, K, operands(device, "int8")),
    "gated": lambda device: gemm_problem(M, N, K, operands(device), gated=True),
    "normed": lambda device: with_norm(gemm_problem(M, N, K, operands(device))),
    "grouped": lambda device: grouped_problem([1, 2, 3], N, K, operands(device)),
    "fp8 grouped": lambda device: grouped_problem([1, 2, 3], N, K, operands(device, "e4m3-blocks")),
}

# Each is a problem, an argument and its bad value. A tuple is the shape and type of a tensor.
BAD_VALUES = [
    ("gemm", "a", (K, BF16)),
    ("gemm", "a", (BF16,)),
    ("gemm", "a", (1, 1, M, K, BF16)),
    ("gemm", "a", (M, K, FP64)),
    ("gemm", "a", (M, K, INT32)),
    ("gemm", "b", (K, BF16)),
    ("gemm", "b", (N, K, BF16)),
    ("gemm", "b", (K, N, FP16)),
    ("gemm", "b", (K, N, torch.uint8)),
    ("gemm", "out", (M, N + 1, BF16)),
    ("gemm", "out", (N, M, BF16)),
    ("gemm", "out", (M, N, FP64)),
    ("gemm", "out", (M, N, INT32)),
    ("gemm", "out_dtype", FP32),
    ("gemm", "bias", (N + 1, FP32)),
    ("gemm", "bias", (M, FP32)),
    ("gemm", "bias", (M, N, FP32)),
    ("gemm", "bias", (N, INT32)),
    ("gemm", "c", (M, N + 1, FP32)),
    ("gemm", "c", (2, M, N, FP32)),
    ("gemm", "beta", 1.0),  # With no c.
    ("gemm", "alpha", math.nan),
    ("gemm", "activation", "tanh"),
    ("gemm", "a_scale", (M, 3, FP32)),  # Blocks are for fp8.
    ("gemm", "backend", "abacus"),
    ("gemm", "norm_offset", 1.0),  # With no weight.
    ("gated", "b", (K, N + 1, BF16)),
    ("gated", "c", (M, N // 2, BF16)),
    ("gated", "bias", (N // 2, BF16)),
    ("gated", "out", (M, N, BF16)),
    ("normed", "norm_weight", (K + 1, BF16)),
    ("normed", "norm_weight", (1, K, BF16)),
    ("normed", "norm_weight", (K, FP64)),
    ("normed", "norm_eps", -1e-6),
    ("normed", "norm_eps", math.nan),
    ("normed", "norm_offset", math.inf),
    ("normed", "a_scale", 2.0),
    ("normed", "a_scale", (M, 1, FP32)),
    ("batch", "b", (2, K, N, BF16)),
    ("batch", "out", (M, N, BF16)),
    ("fp8", "b", (K, N, BF16)),
    ("fp8", "a_scale", (M, 2, FP32)),
    ("fp8", "a_scale", (3, M, FP32)),
    ("fp8", "a_scale", (1, N, FP32)),
    ("fp8", "a_scale", (M, 3, FP64)),
    ("fp8", "a_scale", math.nan),
    ("fp8", "b_scale", (2, 3, FP32)),
    ("fp8", "b_scale", (N, 1, FP32)),
    ("fp8", "b_scale", (3, 2, INT32)),
    ("fp8", "norm_weight", (K, BF16)),
    ("int8", "norm_weight", (K, BF16)),
    ("int8", "b", (K, N, E4M3)),
    ("int8", "alpha", 0.5),
    ("int8", "activation", "gelu"),
    ("int8", "bias", (N, FP32)),
    ("int8", "a_scale", (M, 1, FP32)),
    ("grouped", "a", (2, M, K, BF16)),
    ("grouped", "b", (K, N, BF16)),
    ("grouped", "b", (GROUPS, N, K, BF16)),
    ("grouped", "b", (GROUPS, K, N, FP32)),
    ("grouped", "offsets", (GROUPS + 1, INT32)),
    ("grouped", "offsets", (GROUPS - 1, INT32)),
    ("grouped", "offsets", (1, GROUPS, INT32)),
    ("grouped", "offsets", (GROUPS, FP32)),
    ("grouped", "offsets", (GROUPS, torch.int16)),
    ("grouped", "bias", (GROUPS + 1, N, FP32)),
    ("grouped", "bias", (GROUPS, N - 1, FP32)),
    ("grouped", "out", (M + 1, N, BF16)),
    ("fp8 grouped", "a_scale", (M + 1, 3, FP32)),
    ("fp8 grouped", "b_scale", (GROUPS + 1, 3, 2, FP32)),
    ("fp8 grouped", "b_scale", (GROUPS, 2, 3, FP32)),
]
WRONG_KINDS = [
    ("gemm", "a", [[1.0]]),
    ("gemm", "b", None),
    ("gemm", "bias", 1.0),
    ("gemm", "alpha", "2"),
    ("gemm", "activation", torch.relu),
    ("gemm", "a_scale", "1"),
    ("gemm", "out_dtype", "fp32"),
    ("gemm", "out", "here"),
    ("gemm", "gated", "yes"),
    ("gemm", "norm_weight", 1.0),
    ("normed", "norm_eps", None),
    ("grouped", "offsets", [1, 3, 6]),
]


@pytest.mark.parametrize(("call", "name", "value"), BAD_VALUES, ids=str)
def test_bad_values(call, name, value):
    others = {"beta": 1.0} if name == "c" else {}
    check_bad_value(PROBLEMS[call]("cpu"), name, value, **others)


@pytest.mark.parametrize(("call", "name", "value"), WRONG_KINDS, ids=lambda v: str(v)[:14])
def test_wrong_kinds_of_object(call, name, value):
    refuses_then_works(PROBLEMS[call]("cpu"), TypeError, name, **{name: value})


@pytest.mark.parametrize("call", ["gemm", "grouped"])
def test_an_output_that_overlaps_an_input_or_itself(device, call):
    check_overlapping_output(PROBLEMS[call](device))


def test_a_c_that_overlaps_the_output_in_part(device):
    problem = PROBLEMS["gemm"](device)
    memory = problem.a.new_zeros(M + 1, N)
    refuses_then_works(problem, ValueError, "out", c=memory[1:], beta=1.0, out=memory[:-1])
    assert not memory.any()


def test_a_norm_weight_inside_the_output(device):
    problem = with_norm(gemm_problem(M, N, N, operands(device)))
    out = problem.a.new_ones(M, N)
    refuses_then_works(problem, ValueError, "norm_weight", norm_weight=out[2], out=out)
    assert (out == 1).all()


def test_an_exact_output_has_no_gate():
    problem = PROBLEMS["int8"]("cpu")
    with pytest.raises(ValueError, match="gated is true, but must be false for an int32 output"):
        problem.run(gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["fp8", "fp8 grouped"])
def test_tensors_on_two_devices(call):
    check_two_devices(PROBLEMS[call]("cuda"))


@pytest.mark.parametrize("call", ["gemm", "grouped"])
def test_backward_raises(call):
    check_backward_raises(PROBLEMS[call]("cpu"))
