"""A gate after a GEMM and a norm before it, in every type and layout."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal
from execution import check_replay, check_same_bits
from harness import needs_cuda_build
from product_cases import LAYOUTS, TYPES, operands, term, verify, with_norm

import tilewright as tw
from tilewright import operators
from tilewright.testing import ProductExpectation, gemm_problem
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded

GATED = {"gated": True, "activation": "silu"}
FLOATS = ["bf16", "fp16", "fp32"]


def test_the_oracle_agrees_with_torch_and_notices_each_option():
    x, weight, norm = (
        normal((9, 64), "cpu", seed=1),
        normal((96, 64), "cpu", seed=2),
        torch.rand(64),
    )
    normed = torch.nn.functional.rms_norm(x, (64,), norm + 1, eps=0.5)
    gate, up = (normed @ weight.T).chunk(2, dim=1)
    right = torch.nn.functional.silu(gate) * up
    options = GATED | {"norm_weight": norm, "norm_eps": 0.5, "norm_offset": 1.0}
    problem = replace(gemm_problem(1, 2, 1, operands("cpu")), a=x, b=weight.T, options=options)
    assert ProductExpectation(problem).fault(right) is None
    assert ProductExpectation(problem).fault(torch.nn.functional.silu(up) * gate)
    for change in ({"norm_weight": None}, {"norm_eps": 0.49}, {"norm_offset": 0.99}):
        assert ProductExpectation(problem.with_options(**change)).fault(right)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("width", [67, 192])
def test_a_gate_in_each_type(device, types, width):
    problem = gemm_problem(70, 2 * width, 264, operands(device, types), out_dtype=BF16, **GATED)
    verify(problem.with_options(bias=term(problem, [2 * width]), alpha=-0.75))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("width", [1, 33, 136])
def test_a_gate_in_each_layout(device, layouts, width):
    verify(gemm_problem(19, 2 * width, 72, operands(device, "fp16", layouts), **GATED))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("out_dtype", [FP32, E4M3], ids=label)
def test_the_activation_is_the_gates_alone(device, activation, out_dtype):
    options = {"gated": True, "activation": activation, "out_dtype": out_dtype}
    problem = gemm_problem(20, 144, 64, operands(device), **options)
    verify(problem.with_options(bias=term(problem, (20, 1))), out_layout=None)


@pytest.mark.parametrize("layout", AWKWARD_LAYOUTS)
def test_awkward_layouts(device, layout):
    problem = with_norm(gemm_problem(21, 140, 77, operands(device, "bf16", (layout, layout))))
    weight = guarded(problem.options["norm_weight"][:, None].expand(-1, 2))[:, 1]
    verify(problem.with_options(norm_weight=weight, **GATED), out_layout=layout)


@pytest.mark.parametrize("types", FLOATS)
@pytest.mark.parametrize("weight_dtype", [BF16, FP16, FP32], ids=label)
def test_a_norm_in_each_type(device, types, weight_dtype):
    problem = gemm_problem(5, 136, 200, operands(device, types), b_scale=0.5)
    verify(with_norm(problem, weight_dtype, norm_eps=0.5, norm_offset=1.0))


@pytest.mark.parametrize("out_dtype", [FP32, FP16, E4M3], ids=label)
def test_a_norm_before_another_type_of_output(device, out_dtype):
    verify(with_norm(gemm_problem(5, 136, 200, operands(device), out_dtype=out_dtype)))


def test_many_rows(device):
    verify(with_norm(gemm_problem(333, 272, 136, operands(device), **GATED)))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("shared", ["neither", "a", "b", "b, with gaps between the rows of a"])
def test_batches(device, rows, shared):
    problem = gemm_problem(rows, 144, 72, operands(device), batch=3, **GATED)
    if shared == "a":
        problem = replace(problem, a=problem.a[0])
    elif shared != "neither":
        a = problem.a if shared == "b" else guarded(problem.a, "padded")
        problem = replace(problem, a=a, b=problem.b[0])
    problem = problem.with_options(bias=term(problem, (rows, 1)))
    verify(problem)
    verify(with_norm(problem))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=label)
def test_empty_dimensions(device, sizes):
    problem = gemm_problem(*sizes, operands(device), **GATED)
    verify(with_norm(problem.with_options(bias=term(problem, sizes[1:2]))))


def test_a_replay_reads_new_inputs(device):
    first, second = (gemm_problem(4, 272, 512, operands(device, seed=n), **GATED) for n in (0, 1))
    check_replay(with_norm(first), second, device)


def test_the_same_bits_beside_a_busy_stream(device):
    check_same_bits(with_norm(gemm_problem(4, 272, 2048, operands(device), **GATED)), device)


def test_a_norm_takes_no_operator_away_and_needs_room_for_one_copy(device):
    problem = gemm_problem(300, 128, 256, operands(device))
    normed = with_norm(problem)
    assert sorted(normed.operators()) == sorted(problem.operators())
    name = problem.operators()[0]
    plain, with_copy = (
        tw.workspace_size(tw.gemm, *each.arguments, **each.options, backend=name)
        for each in (problem, normed)
    )
    assert 0 <= with_copy - plain - problem.a.nbytes <= 512


@needs_cuda_build
@pytest.mark.parametrize(("target", "backend"), [("80", "portable"), ("90a", "hopper")])
def test_each_gpu_has_operators_for_both(target, backend):
    problem = with_norm(gemm_problem(300, 256, 256, operands("cpu"), **GATED))
    out = problem.a.new_empty(problem.out_shape)
    arguments = operators.GemmArguments(*problem.arguments, out, FP32, **problem.options)
    assert operators.get_operators(arguments, target_sm=target)[0].name.startswith(backend)
