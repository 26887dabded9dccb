"""A bad argument to a product raises an error that names it, and nothing is written."""

import inspect
import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, FP64
from product_cases import INT32, destination, operands

from tilewright.testing import ProductExpectation, expert_layer, gemm_problem, grouped_problem
from tilewright.testing.memory import bits, guards_intact

M, N, K, GROUPS = 6, 136, 264, 3
TOKENS, EXPERTS, HIDDEN, WIDTH = 5, 4, 136, 72
PROBLEMS = {
    "gemm": lambda device: gemm_problem(M, N, K, operands(device)),
    "batch": lambda device: gemm_problem(M, N, K, operands(device), batch=3),
    "fp8": lambda device: gemm_problem(M, N, K, operands(device, "e4m3-blocks")),
    "int8": lambda device: gemm_problem(M, N, K, operands(device, "int8")),
    "grouped": lambda device: grouped_problem([1, 2, 3], N, K, operands(device)),
    "fp8 grouped": lambda device: grouped_problem([1, 2, 3], N, K, operands(device, "e4m3-blocks")),
    "moe": lambda device: expert_layer(TOKENS, EXPERTS, 2, HIDDEN, WIDTH, operands(device)),
    "fp8 moe": lambda device: expert_layer(
        TOKENS, EXPERTS, 2, HIDDEN, WIDTH, operands(device, b_dtype=E4M3, scales=(None, "block"))
    ),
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
    ("gemm", "b", (K, N, E4M3)),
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
    ("moe", "x", (HIDDEN, BF16)),
    ("moe", "x", (TOKENS, HIDDEN, FP64)),
    ("moe", "w_gate_up", (EXPERTS, 2 * WIDTH + 1, HIDDEN, BF16)),
    ("moe", "w_gate_up", (EXPERTS, HIDDEN, 2 * WIDTH, BF16)),
    ("moe", "w_gate_up", (EXPERTS, 2 * WIDTH, HIDDEN, FP16)),
    ("moe", "w_down", (EXPERTS, WIDTH, HIDDEN, BF16)),
    ("moe", "w_down", (EXPERTS + 1, HIDDEN, WIDTH, BF16)),
    ("moe", "w_down", (EXPERTS, HIDDEN, WIDTH, FP32)),
    ("moe", "expert_ids", (TOKENS + 1, 2, INT32)),
    ("moe", "expert_ids", (TOKENS, 2, FP32)),
    ("moe", "expert_weights", (TOKENS, 3, FP32)),
    ("moe", "expert_weights", (TOKENS, 2, INT32)),
    ("moe", "gate_up_bias", (EXPERTS, WIDTH, FP32)),
    ("moe", "down_bias", (EXPERTS, WIDTH, FP32)),
    ("moe", "gate_up_scale", (EXPERTS, 2, 2, FP32)),  # Scales are for fp8.
    ("moe", "activation", "tanh"),
    ("moe", "limit", -1.0),
    ("moe", "limit", math.nan),
    ("moe", "up_offset", math.nan),
    ("moe", "out", (TOKENS, HIDDEN + 1, BF16)),
    ("moe", "backend", "abacus"),
    ("fp8 moe", "gate_up_scale", None),
    ("fp8 moe", "down_scale", (EXPERTS, 1, 2, FP32)),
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
    ("grouped", "offsets", [1, 3, 6]),
    ("moe", "expert_ids", [[0, 1]]),
    ("moe", "interleaved", "no"),
    ("moe", "limit", "7"),
]


def arguments_of(problem):
    return inspect.signature(problem.call).bind(*problem.arguments, **problem.options).arguments


def refuses_then_works(problem, error, name, **changes):
    out = destination(problem)
    with pytest.raises(error, match=rf"\b{name}\b"):
        problem.call(**arguments_of(problem) | {"out": out} | changes)
    assert (bits(out) == -1).all()
    assert guards_intact(out)
    assert ProductExpectation(problem).fault(problem.run(out=out)) is None


@pytest.mark.parametrize(("call", "name", "value"), BAD_VALUES, ids=str)
def test_bad_values(call, name, value):
    if isinstance(value, tuple):
        value = torch.zeros(value[:-1]).to(value[-1])
    others = {"beta": 1.0} if name == "c" else {}
    refuses_then_works(PROBLEMS[call]("cpu"), ValueError, name, **{name: value}, **others)


@pytest.mark.parametrize(("call", "name", "value"), WRONG_KINDS, ids=lambda v: str(v)[:14])
def test_wrong_kinds_of_object(call, name, value):
    refuses_then_works(PROBLEMS[call]("cpu"), TypeError, name, **{name: value})


def test_an_option_that_its_activation_would_ignore():
    problem = PROBLEMS["moe"]("cpu")
    refuses_then_works(problem, ValueError, "silu_alpha", activation="relu", silu_alpha=2.0)


@pytest.mark.parametrize("call", ["gemm", "grouped", "moe"])
def test_an_output_that_overlaps_an_input_or_itself(device, call):
    problem = PROBLEMS[call](device)
    first = problem.arguments[0]
    before, (rows, columns) = first.clone(), problem.out_shape
    refuses_then_works(problem, ValueError, "out", out=first[:, :columns])
    assert torch.equal(first, before)
    refuses_then_works(problem, ValueError, "out", out=destination(problem)[:1].expand(rows, -1))


def test_a_c_that_overlaps_the_output_in_part(device):
    problem = PROBLEMS["gemm"](device)
    memory = problem.a.new_zeros(M + 1, N)
    refuses_then_works(problem, ValueError, "out", c=memory[1:], beta=1.0, out=memory[:-1])
    assert not memory.any()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["fp8", "fp8 grouped", "fp8 moe"])
def test_tensors_on_two_devices(call):
    problem = PROBLEMS[call]("cuda")
    for name, tensor in list(arguments_of(problem).items())[1:]:
        refuses_then_works(problem, ValueError, name, **{name: tensor.cpu()})


@pytest.mark.parametrize("call", ["gemm", "grouped", "moe"])
def test_backward_raises(call):
    problem = PROBLEMS[call]("cpu")
    problem.arguments[1].requires_grad_()
    out = problem.run()
    assert ProductExpectation(problem).fault(out) is None
    with pytest.raises(RuntimeError, match=r"(?i)forward|backward"):
        out.sum().backward()
