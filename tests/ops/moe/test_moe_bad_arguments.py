"""A bad argument to `moe` raises an error that names it, and nothing is written."""

import math

import pytest
from cases import BF16, E4M3, FP16, FP32, FP64
from product_cases import INT32, operands
from refusals import (
    check_backward_raises,
    check_bad_value,
    check_overlapping_output,
    check_two_devices,
    refuses_then_works,
)

from tilewright.testing import expert_layer

TOKENS, EXPERTS, HIDDEN, WIDTH = 5, 4, 136, 72
PROBLEMS = {
    "moe": lambda device: expert_layer(TOKENS, EXPERTS, 2, HIDDEN, WIDTH, operands(device)),
    "fp8 moe": lambda device: expert_layer(
        TOKENS, EXPERTS, 2, HIDDEN, WIDTH, operands(device, b_dtype=E4M3, scales=(None, "block"))
    ),
}

# Each is a problem, an argument and its bad value. A tuple is the shape and type of a tensor.
BAD_VALUES = [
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
    ("moe", "expert_ids", [[0, 1]]),
    ("moe", "interleaved", "no"),
    ("moe", "limit", "7"),
]


@pytest.mark.parametrize(("call", "name", "value"), BAD_VALUES, ids=str)
def test_bad_values(call, name, value):
    check_bad_value(PROBLEMS[call]("cpu"), name, value)


@pytest.mark.parametrize(("call", "name", "value"), WRONG_KINDS, ids=lambda v: str(v)[:14])
def test_wrong_kinds_of_object(call, name, value):
    refuses_then_works(PROBLEMS[call]("cpu"), TypeError, name, **{name: value})


def test_an_option_that_its_activation_would_ignore():
    problem = PROBLEMS["moe"]("cpu")
    refuses_then_works(problem, ValueError, "silu_alpha", activation="relu", silu_alpha=2.0)


def test_an_output_that_overlaps_an_input_or_itself(device):
    check_overlapping_output(PROBLEMS["moe"](device))


@pytest.mark.gpu
def test_tensors_on_two_devices():
    check_two_devices(PROBLEMS["fp8 moe"]("cuda"))


def test_backward_raises():
    check_backward_raises(PROBLEMS["moe"]("cpu"))
