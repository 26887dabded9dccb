"""8-bit weights under 16-bit inputs, and scale blocks of 32, on every CPU operator."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, normal
from harness import verify_with_reference
from product_cases import INT8, LAYOUTS, term, verify, with_norm, with_scales_in
from refusals import check_bad_value

import tilewright as tw
from tilewright.testing import (
    Operands,
    Product,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.trials import quantize_trial

each_weight_type = pytest.mark.parametrize("b_dtype", [E4M3, E5M2, INT8], ids=str)
SCALES = [("number", 128), ("tensor", 128), ("line", 128), ("block", 128), ("block", 32)]


def widening(b_dtype, scale="block", block=128, dtype=BF16, layouts="kk"):
    scales, layouts = (None, scale), LAYOUTS[layouts]
    return Operands(dtype=dtype, b_dtype=b_dtype, scales=scales, scale_block=block, layouts=layouts)


def small_blocks(scales=("block", "block"), layouts="kk"):
    return Operands(dtype=E4M3, scales=scales, scale_block=32, layouts=LAYOUTS[layouts])


@pytest.mark.parametrize(("scale", "block"), SCALES)
@each_weight_type
def test_scales(b_dtype, scale, block):
    verify(gemm_problem(2, 131, 300, widening(b_dtype, scale, block), out_dtype=FP32))
    verify(grouped_problem([11, 0, 1], 131, 150, widening(b_dtype, scale, block, FP16, "kn")))


@each_weight_type
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_x_is_not_rounded(dtype, b_dtype):
    x = normal((9, 40), "cpu", dtype)
    verify(Product(x, torch.eye(40).to(b_dtype)), known=x)


@each_weight_type
def test_epilogues_and_the_norm(b_dtype):
    problem = gemm_problem(3, 134, 200, widening(b_dtype))
    bias = term(problem, (134,))
    verify(problem.with_options(bias=bias, c=term(problem, (3, 134)), activation="relu"))
    verify(with_norm(problem, gated=True, activation="silu", bias=bias))


@pytest.mark.parametrize("build", [expert_layer, routed_layer])
@pytest.mark.parametrize(("scale", "block"), SCALES[2:])
@pytest.mark.parametrize("b_dtype", [E4M3, INT8], ids=str)
def test_experts_with_inputs_that_are_not_rounded(b_dtype, scale, block, build):
    options = {"weight_only": True} if b_dtype == E4M3 else {}
    verify(build(5, 3, 2, 140, 70, widening(b_dtype, scale, block, FP16), **options))


def test_one_scale_for_each_expert():
    layer = expert_layer(5, 3, 2, 140, 70, widening(E4M3, "line"), weight_only=True)
    verify(layer.with_options(down_scale=layer.options["down_scale"][:, :1]))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 33, 33), (3, 20, 32), (3, 70, 20), (2, 20, 70), (30, 130, 1100)], ids=str
)
def test_blocks_of_32(m, n, k, layouts):
    verify(gemm_problem(m, n, k, small_blocks(layouts=layouts), out_dtype=FP32))


def test_each_operand_has_its_own_blocks():
    small = gemm_problem(3, 140, 300, small_blocks())
    large = gemm_problem(3, 140, 300, Operands(dtype=E4M3, scales=("block", "block")))
    for name in ("a_scale", "b_scale"):
        verify(small.with_options(**{name: large.options[name]}))


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float8_e8m0fnu], ids=str)
def test_types_of_scale(dtype):
    verify(with_scales_in(grouped_problem([2, 0, 9], 70, 100, small_blocks()), dtype))
    verify(with_scales_in(expert_layer(5, 3, 2, 140, 70, widening(E4M3, block=32)), dtype))


@pytest.mark.parametrize("build", [expert_layer, routed_layer])
def test_inputs_are_rounded_in_blocks_as_wide_as_the_weights(build):
    """In a block of 128, the outlier would round all its neighbours to zero."""
    layer = build(4, 2, 2, 256, 96, widening(E4M3, block=32))
    layer.x[:, ::128] = 1e8
    layer.w_gate_up.view(torch.uint8)[..., ::128] = 0
    verify(layer)
    assert layer.run().abs().max() > 0.1


@pytest.mark.parametrize("block", [(1, 32), (32, 32), (32, 1), (128, 32), (32, -1)], ids=str)
@pytest.mark.parametrize("shape", [(20, 32), (2, 70, 550)], ids=str)
def test_quantize(shape, block):
    verify_with_reference(quantize_trial(normal(shape, "cpu", BF16), block, E4M3))


def test_gemm_takes_what_quantize_gives():
    a, w = normal((5, 100), "cpu", BF16), normal((70, 100), "cpu", BF16, seed=1)
    (a8, a_scale), (w8, w_scale) = tw.quantize(a, (1, 32)), tw.quantize(w, (32, 32))
    exact = a.double() @ w.double().T
    for out in (
        tw.gemm(a8, w8.T, a_scale=a_scale, b_scale=w_scale.T),
        tw.gemm(a, w8.T, b_scale=w_scale.T),
    ):
        assert (out - exact).norm() < 0.05 * exact.norm()


M, N, K = 3, 136, 264
PROBLEMS = {
    "widening": lambda: gemm_problem(M, N, K, widening(INT8)),
    "fp32": lambda: gemm_problem(M, N, K, Operands(dtype=FP32)),
    "bf16": lambda: gemm_problem(M, N, K, Operands()),
    "small": lambda: gemm_problem(M, N, K, small_blocks()),
    "int8 moe": lambda: expert_layer(M, 2, 1, K, N, widening(INT8)),
    "fp8 moe": lambda: expert_layer(M, 2, 1, K, N, widening(E4M3)),
}
BAD_VALUES = [
    ("widening", "a_scale", (M, 3, FP32)),
    ("widening", "b_scale", (3, N, FP32)),
    ("widening", "out", (M, N, torch.int32)),
    ("fp32", "b", (K, N, E4M3)),
    ("bf16", "b_scale", (9, 5, FP32)),
    ("small", "a_scale", (M, 5, FP32)),
    ("small", "b_scale", (9, 2, FP32)),  # 32 along K, and 128 along N.
    ("small", "b_scale", (3, 5, FP32)),
    ("int8 moe", "x", (M, K, FP32)),
    ("int8 moe", "down_scale", None),
    ("int8 moe", "down_scale", (2, 1, N, FP32)),
    ("int8 moe", "down_scale", (K, 1, FP32)),
    ("int8 moe", "w_down", (2, K, N, E4M3)),
    ("fp8 moe", "down_scale", (2, K, 1, FP32)),  # Without weight_only.
]


@pytest.mark.parametrize(("call", "name", "value"), BAD_VALUES, ids=str)
def test_bad_values(call, name, value):
    check_bad_value(PROBLEMS[call](), name, value)
