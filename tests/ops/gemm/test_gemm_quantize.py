"""`gemm_quantize` gives the very bits of `gemm` and then `quantize`, in one launch or in two."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP32, label, sized
from harness import needs_cuda_build, verify_trial, verify_with_reference
from product_cases import LAYOUTS, TYPES, operands, term

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.testing import gemm_problem
from tilewright.testing.memory import bits
from tilewright.testing.product_oracle import could_round_to
from tilewright.testing.trials import gemm_quantize_trial

GATED = {"gated": True, "activation": "silu"}


def mlp(device, rows, width, k, layouts="kk", **options):
    fp8 = operands(device, "e4m3-blocks", layouts)
    return gemm_problem(rows, 2 * width, k, fp8, **GATED | options)


def test_known_values(device):
    a = torch.tensor([[1.0, 0.0], [0.0, 2.0]], device=device)
    b = torch.tensor([[896.0, -2.0], [3.5, 7.0]], device=device)
    values, scale = tw.gemm_quantize(a, b)
    assert (values.dtype, scale.dtype) == (E4M3, FP32)
    assert values.float().tolist() == [[448, -1], [224, 448]]
    assert scale.tolist() == [[2], [1 / 32]]


def test_the_check_sees_one_wrong_value_or_scale():
    trial = gemm_quantize_trial(mlp("cpu", 3, 128, 256))
    values, scale = trial.run(None, {})
    assert trial.judge(values, scale) is None
    assert trial.judge(values, scale.nextafter(2 * scale))
    bits(values)[2, 5] ^= 1
    assert trial.judge(values, scale)


@pytest.mark.parametrize(("above", "is_tie"), [(0, True), (2**-8, False)])
def test_the_check_lets_only_a_tie_round_either_way(above, is_tie):
    """bf16 has 17 and 17.125, which e4m3 rounds to 16 and 18."""
    sums, scale = torch.tensor([[448, 17.0625 + above]]), torch.ones(1, 1)
    verdicts = [
        could_round_to(sums, BF16, torch.tensor([[448, value]]).to(E4M3), scale)
        for value in (15, 16, 18, 20)
    ]
    assert verdicts == [False, is_tie, True, False]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("types", TYPES)
def test_types(device, types, gated):
    problem = gemm_problem(9, 268, 136, operands(device, types), gated=gated, activation="gelu")
    verify_with_reference(gemm_quantize_trial(problem))


@pytest.mark.parametrize("rows", [1, 64, 65, 130, 300])
@pytest.mark.parametrize(("width", "k"), [(128, 256), (384, 720)])
def test_an_mlp(device, rows, width, k):
    verify_trial(gemm_quantize_trial(mlp(device, rows, width, k)))


@pytest.mark.parametrize("scales", ["tensor", "line"])
def test_scales_that_the_epilogue_applies(device, scales):
    fp8 = operands(device, "e4m3", scales=(scales, scales))
    verify_trial(gemm_quantize_trial(gemm_problem(130, 768, 400, fp8, **GATED)))


def test_many_tiles(device):
    sizes = sized(device, cpu=(140, 256, 256), gpu=(2100, 2176, 1280))
    verify_trial(gemm_quantize_trial(mlp(device, *sizes)))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("by_row", [False, True])
def test_a_bias_in_each_layout(device, layouts, by_row):
    problem = mlp(device, 70, 256, 384, layouts, activation="gelu_tanh")
    bias = term(problem, (70, 1) if by_row else (512,), BF16)
    verify_trial(gemm_quantize_trial(problem.with_options(bias=bias)))


def test_rows_that_are_zero_tiny_or_not_finite(device):
    problem = mlp(device, 8, 128, 256, activation=None)
    factors = [0, 1e-11, 1e-18, 1e19, 1e30, torch.inf, torch.nan, 1]
    problem.options["a_scale"].mul_(torch.tensor(factors, device=device)[:, None])
    verify_trial(gemm_quantize_trial(problem))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=label)
def test_empty_dimensions(device, sizes):
    verify_with_reference(gemm_quantize_trial(gemm_problem(*sizes, operands(device), **GATED)))


@needs_cuda_build
@pytest.mark.parametrize(("rows", "is_fused"), [(16, False), (4096, True)])
def test_an_h100_rounds_many_rows_in_the_epilogue(rows, is_fused):
    def empty(*shape, dtype=FP32):
        return torch.empty(shape, dtype=dtype, device="meta")

    a, weight = empty(rows, 4096, dtype=E4M3), empty(2048, 4096, dtype=E4M3)
    scales = {"a_scale": empty(rows, 32), "b_scale": empty(16, 32).T}
    choice = Inquiry(tw.gemm_quantize, a, weight.T, **scales, **GATED).operators("90a")[0]
    assert choice.name.startswith("hopper.m128n256") == is_fused
    assert not is_fused or choice.workspace_bytes < rows * 1024


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_batch_is_refused(name):
    problem = gemm_problem(3, 8, 8, operands("cpu"))
    problem = replace(problem, **{name: getattr(problem, name)[None]})
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        tw.gemm_quantize(*problem.arguments)
