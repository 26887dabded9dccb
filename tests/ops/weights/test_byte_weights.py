"""8-bit weights under 16-bit inputs, and scale blocks of 32, on every operator."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, normal
from harness import each_operator, verify_with_reference
from product_cases import (
    INT8,
    LAYOUTS,
    operands,
    operators_of,
    term,
    verify,
    with_norm,
    with_scales_in,
)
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
from tilewright.testing.memory import guarded
from tilewright.testing.trials import exact_fault, quantize_trial

each_weight_type = pytest.mark.parametrize("b_dtype", [E4M3, E5M2, INT8], ids=str)
SCALES = [("number", 128), ("tensor", 128), ("line", 128), ("block", 128), ("block", 32)]


def widening(device, b_dtype, scale="block", block=128, dtype=BF16, layouts="kk"):
    fields = {"dtype": dtype, "b_dtype": b_dtype, "scales": (None, scale), "scale_block": block}
    return Operands(device=device, layouts=LAYOUTS[layouts], **fields)


def small_blocks(device, layouts="kk"):
    return operands(device, "e4m3-blocks", layouts, scale_block=32)


@pytest.mark.parametrize(("scale", "block"), SCALES)
@each_weight_type
def test_scales(device, b_dtype, scale, block):
    verify(gemm_problem(2, 131, 300, widening(device, b_dtype, scale, block), out_dtype=FP32))
    verify(
        grouped_problem([11, 0, 1], 131, 150, widening(device, b_dtype, scale, block, FP16, "kn"))
    )


@each_weight_type
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_x_is_not_rounded(device, dtype, b_dtype):
    x = normal((9, 40), device, dtype)
    verify(Product(x, torch.eye(40, device=device).to(b_dtype)), known=x)


@each_weight_type
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("m", [4, 128])
def test_every_code_is_exact(device, m, dtype, b_dtype):
    codes = (torch.arange(256)[:, None] + torch.arange(0, 384, 3)).to(torch.uint8).to(device)
    codes[~codes.view(b_dtype).float().isfinite()] = 0
    b, x = codes.view(b_dtype).T, torch.eye(128, dtype=dtype, device=device)[-m:]
    verify(Product(x, b), known=b.float()[-m:])


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("m", "scale"), [(3, "line"), (3, "block"), (70, "line"), (70, "block")])
@pytest.mark.parametrize(
    ("b_dtype", "codes"), [(E4M3, (0x7F, 0xFF)), (E5M2, (0x7D, 0xFF))], ids=str
)
def test_a_nan_code_spoils_its_column_alone(device, b_dtype, codes, m, scale, dtype):
    problem = gemm_problem(m, 64, 136, widening(device, b_dtype, scale, 32, dtype))
    stored = problem.b.view(torch.uint8)
    stored[0, 3], stored[-1, -1] = codes
    wanted = problem.b.float().isnan().any(0)
    each_operator(
        operators_of(problem),
        problem,
        lambda name: exact_fault(problem.run(backend=name).isnan(), wanted),
    )


@each_weight_type
def test_epilogues_and_the_norm(device, b_dtype):
    problem = gemm_problem(3, 134, 200, widening(device, b_dtype))
    bias = term(problem, (134,))
    verify(problem.with_options(bias=bias, c=term(problem, (3, 134)), activation="relu"))
    verify(with_norm(problem, gated=True, activation="silu", bias=bias))


@pytest.mark.parametrize("build", [expert_layer, routed_layer])
@pytest.mark.parametrize(("scale", "block"), SCALES[2:])
@pytest.mark.parametrize("b_dtype", [E4M3, INT8], ids=str)
def test_experts_with_inputs_that_are_not_rounded(device, b_dtype, scale, block, build):
    options = {"weight_only": True} if b_dtype == E4M3 else {}
    verify(build(5, 3, 2, 140, 70, widening(device, b_dtype, scale, block, FP16), **options))


def test_one_scale_for_each_expert(device):
    layer = expert_layer(5, 3, 2, 140, 70, widening(device, E4M3, "line"), weight_only=True)
    verify(layer.with_options(down_scale=layer.options["down_scale"][:, :1]))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 33, 33), (3, 20, 32), (3, 70, 20), (2, 20, 70), (30, 130, 1100)], ids=str
)
def test_blocks_of_32(device, m, n, k, layouts):
    verify(gemm_problem(m, n, k, small_blocks(device, layouts=layouts), out_dtype=FP32))


def test_each_operand_has_its_own_blocks(device):
    small = gemm_problem(3, 140, 300, small_blocks(device))
    large = gemm_problem(
        3, 140, 300, Operands(device=device, dtype=E4M3, scales=("block", "block"))
    )
    for name in ("a_scale", "b_scale"):
        verify(small.with_options(**{name: large.options[name]}))


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float8_e8m0fnu], ids=str)
def test_types_of_scale(device, dtype):
    verify(with_scales_in(grouped_problem([2, 0, 9], 70, 100, small_blocks(device)), dtype))
    verify(with_scales_in(expert_layer(5, 3, 2, 140, 70, widening(device, E4M3, block=32)), dtype))


@pytest.mark.parametrize("build", [expert_layer, routed_layer])
def test_inputs_are_rounded_in_blocks_as_wide_as_the_weights(device, build):
    """In a block of 128, the outlier would round all its neighbours to zero."""
    layer = build(4, 2, 2, 256, 96, widening(device, E4M3, block=32))
    layer.x[:, ::128] = 1e8
    layer.w_gate_up.view(torch.uint8)[..., ::128] = 0
    verify(layer)
    assert layer.run().abs().max() > 0.1


@pytest.mark.parametrize(
    "block", [(1, 32), (32, 32), (32, 1), (128, 32), (32, -1), (32, 128), (-1, 32)], ids=str
)
@pytest.mark.parametrize("shape", [(20, 32), (2, 170, 550)], ids=str)
def test_quantize(device, shape, block):
    x = normal(shape, device, BF16)
    for layout in ("contiguous", "column_major"):
        verify_with_reference(quantize_trial(guarded(x, layout), block, E4M3))


def test_gemm_takes_what_quantize_gives(device):
    a, w = normal((5, 100), device, BF16), normal((70, 100), device, BF16, seed=1)
    (a8, a_scale), (w8, w_scale) = tw.quantize(a, (1, 32)), tw.quantize(w, (32, 32))
    exact = a.double() @ w.double().T
    for out in (
        tw.gemm(a8, w8.T, a_scale=a_scale, b_scale=w_scale.T),
        tw.gemm(a, w8.T, b_scale=w_scale.T),
    ):
        assert (out - exact).norm() < 0.05 * exact.norm()


M, N, K = 3, 136, 264
PROBLEMS = {
    "widening": lambda: gemm_problem(M, N, K, widening("cpu", INT8)),
    "fp32": lambda: gemm_problem(M, N, K, Operands(dtype=FP32)),
    "bf16": lambda: gemm_problem(M, N, K, Operands()),
    "small": lambda: gemm_problem(M, N, K, small_blocks("cpu")),
    "int8 moe": lambda: expert_layer(M, 2, 1, K, N, widening("cpu", INT8)),
    "fp8 moe": lambda: expert_layer(M, 2, 1, K, N, widening("cpu", E4M3)),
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
