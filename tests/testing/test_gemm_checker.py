"""The check of products passes what torch computes, and fails what is wrong."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label
from product_cases import operands, term
from torch.nn import functional

from tilewright.testing import ProductExpectation, expert_layer, gemm_problem, grouped_problem
from tilewright.testing.product_oracle import quantized


def by_torch(problem):
    return (problem.a.float() @ problem.b.float()).to(problem.out_dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=label)
def test_it_fails_nan_zeros_a_dropped_tile_and_a_lost_term(device, dtype):
    problem = gemm_problem(70, 72, 4096, operands(device, dtype=dtype))
    expectation, right = ProductExpectation(problem), by_torch(problem)
    assert expectation.fault(right) is None
    assert "5040 of 5040 wrong (5040 NaN" in expectation.fault(torch.full_like(right, torch.nan))
    assert "slope 0.00" in expectation.fault(torch.zeros_like(right))
    assert "slope 2.00" in expectation.fault(2 * right)
    assert "not torch" in expectation.fault(right.double())
    right[64:, 64:] = 0
    assert "rows 64-69; columns 64-71" in expectation.fault(right)
    assert expectation.fault(by_torch(replace(problem, a=problem.a[:, 1:], b=problem.b[1:])))


def test_it_fails_parts_rounded_to_16_bits(device):
    problem = gemm_problem(64, 64, 256, operands(device))
    halves = zip(problem.a.chunk(2, 1), problem.b.chunk(2, 0), strict=True)
    out = sum(by_torch(replace(problem, a=a, b=b)) for a, b in halves)
    assert "not the strict bound" in ProductExpectation(problem).fault(out)


def test_it_applies_block_scales_and_the_epilogue(device):
    problem = gemm_problem(5, 130, 200, operands(device, "e4m3-blocks"), alpha=2.0, beta=3.0)
    bias, c = term(problem, (5, 1)), term(problem, (5, 130))
    a_scale, b_scale = problem.options["a_scale"], problem.options["b_scale"]
    depth, column = (torch.arange(extent, device=device) // 128 for extent in (200, 130))
    a, b = problem.a.float() * a_scale[:, depth], problem.b.float() * b_scale[depth][:, column]
    out = functional.silu(2 * a @ b + bias + 3 * c).to(BF16)
    problem = problem.with_options(bias=bias, c=c, activation="silu")
    assert ProductExpectation(problem).fault(out) is None
    assert ProductExpectation(problem, [4, 1]).fault(out) is None
    assert ProductExpectation(problem.with_options(b_scale=b_scale.T)).fault(out)


def test_it_names_groups_and_wants_zeros_after_them(device):
    problem = grouped_problem([2, 0, 3], 8, 16, operands(device, "fp32"), padding=1)
    a, b = problem.a, problem.b
    out = torch.cat([a[:2] @ b[0], a[2:5] @ b[2], a.new_zeros(1, 8)])
    assert ProductExpectation(problem).fault(out) is None
    out[5] = 1e-9
    assert "rows 5;" in ProductExpectation(problem).fault(out)
    out[3] = a[3] @ b[1]
    assert "groups 2; rows 3;" in ProductExpectation(problem, [0, 3]).fault(out)


@pytest.mark.parametrize("fp8", [False, True])
def test_it_fails_a_layer_that_drops_one_choice(device, fp8):
    fields = {"b_dtype": E4M3, "scales": (None, "block")} if fp8 else {}
    layer = expert_layer(9, 4, 2, 128, 64, operands(device, **fields))
    up, down = (
        getattr(layer, f"w_{name}").float() * layer.options.get(f"{name}_scale", 1)
        for name in ("gate_up", "down")
    )

    def as_input(values):
        """Under fp8 weights, a product's input is rounded too. A row here has one scale."""
        stored, scale = quantized(values) if fp8 else (values, 1)
        return stored.float() * scale

    gate, up = torch.einsum("tkih,th->tki", up[layer.expert_ids], as_input(layer.x)).chunk(2, -1)
    hidden = as_input(functional.silu(gate) * up)
    terms = torch.einsum("tkhi,tki->tkh", down[layer.expert_ids], hidden)
    terms *= layer.expert_weights[..., None]
    expectation = ProductExpectation(layer)
    assert expectation.fault(terms.sum(1).to(BF16)) is None
    terms[7, terms[7].abs().amax(dim=1).argmax()] = 0
    assert "rows 7;" in expectation.fault(terms.sum(1).to(BF16))
