"""A bad argument to `routed_moe` raises an error that names it, and nothing is written."""

import math

import pytest
from cases import BF16, FP16, FP32, FP64
from product_cases import INT32, operands, with_norm
from refusals import (
    check_backward_raises,
    check_bad_value,
    check_overlapping_output,
    refuses_then_works,
)

from tilewright.testing import routed_layer

T, E, H, WIDTH = 5, 6, 128, 16

# An argument and its bad value. A tuple is the shape and type of a tensor.
BAD_VALUES = [
    ("x", (H, BF16)),
    ("x", (T, H, FP64)),
    ("logits", (T + 1, E, FP32)),
    ("logits", (T, E + 1, FP32)),
    ("logits", (E, FP32)),
    ("logits", (T, E, INT32)),
    ("w_gate_up", (E, 2 * WIDTH + 1, H, BF16)),
    ("w_gate_up", (E, 2 * WIDTH, H, FP16)),
    ("w_down", (E, WIDTH, H, BF16)),
    ("top_k", 0),
    ("top_k", E + 1),
    ("scoring", "tanh"),
    ("routing_bias", (E + 1, FP32)),
    ("routing_scale", math.nan),
    ("groups", 2),  # With no top_groups.
    ("norm_weight", (H + 1, BF16)),
    ("norm_weight", (H, INT32)),
    ("norm_eps", -1.0),
    ("norm_offset", math.inf),
    ("residual", (H, BF16)),
    ("residual", (T, H, FP64)),
    ("down_bias", (E, H + 1, BF16)),
    ("down_scale", (E, 1, 1, FP32)),
    ("limit", 0.0),
    ("out", (T, H + 1, BF16)),
    ("backend", "abacus"),
]


def layer(device="cpu"):
    return with_norm(routed_layer(T, E, 2, H, WIDTH, operands(device)))


@pytest.mark.parametrize(("name", "value"), BAD_VALUES, ids=str)
def test_bad_values(name, value):
    check_bad_value(layer(), name, value)


@pytest.mark.parametrize(("name", "value"), [("logits", None), ("top_k", 2.0), ("residual", 1.0)])
def test_wrong_kinds_of_object(name, value):
    refuses_then_works(layer(), TypeError, name, **{name: value})


def test_an_output_that_overlaps_x_or_itself(device):
    check_overlapping_output(layer(device))


@pytest.mark.parametrize("name", ["residual", "logits", "norm_weight"])
def test_an_output_that_overlaps_another_input_in_part(device, name):
    problem = layer(device)
    memory = problem.x.new_zeros(T + 1, H)
    views = {"residual": memory[1:], "logits": memory[1:, :E], "norm_weight": memory[1]}
    refuses_then_works(problem, ValueError, name, out=memory[:-1], **{name: views[name]})
    assert not memory.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["residual", "logits", "norm_weight", "routing_bias"])
def test_tensors_on_two_devices(name):
    host = layer()
    tensors = vars(host) | host.options | {"residual": host.x, "routing_bias": host.logits[0]}
    refuses_then_works(layer("cuda"), ValueError, name, **{name: tensors[name]})


def test_backward_raises():
    check_backward_raises(layer())
