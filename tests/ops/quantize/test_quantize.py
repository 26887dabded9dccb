"""`quantize` gives the oracle's bits, and its results are what `gemm` takes."""

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, label, normal, sized, uniform
from harness import each_operator, record

import tilewright as tw
from tilewright.testing.memory import AWKWARD_LAYOUTS, bits, guarded
from tilewright.testing.trials import quantize_trial

BLOCKS = [(rows, columns) for rows in (1, 128, -1) for columns in (1, 128, -1)]
USUAL_BLOCKS = [(1, 128), (128, 128), (1, -1), (-1, -1)]


def draw(shape, device, dtype=BF16, layout="contiguous"):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = uniform((*shape[:-1], 1), device, -4, 4) + uniform(shape[-1:], device, -2, 2, seed=3)
    return guarded((normal(shape, device) * sizes.exp2()).to(dtype), layout)


def verify(x, block, dtype=E4M3, **norm):
    trial = quantize_trial(x, block, dtype, **norm)
    names = trial.operators() + (trial.operators(backend="reference") if x.is_cpu else [])
    each_operator(names, trial, trial.fault)


@pytest.mark.parametrize("shape", [(1, 1), (130, 257), (2, 129, 136)], ids=label)
@pytest.mark.parametrize("block", BLOCKS, ids=label)
def test_blocks(device, block, shape):
    verify(draw(shape, device), block)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("source", [FP16, BF16, FP32], ids=label)
@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=label)
def test_types(device, block, source, dtype):
    verify(draw(sized(device, cpu=(130, 256), gpu=(520, 1024)), device, source), block, dtype)


@pytest.mark.parametrize("layout", ["pitched", "transposed", *AWKWARD_LAYOUTS])
@pytest.mark.parametrize("block", USUAL_BLOCKS[:3], ids=label)
def test_layouts(device, block, layout):
    verify(draw((2, 130, 200), device, layout=layout), block)


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=label)
def test_zeros_extremes_and_values_that_are_not_finite(device, block):
    x = draw((260, 256), device, FP32)
    x[:128, :128] = x[130] = 0
    x[131] *= 1e-40
    x[132, 0], x[133, 1], x[134, 2] = torch.nan, torch.inf, -torch.inf
    x[135] = torch.nan
    verify(x, block)
    x[259, 255] = torch.finfo(FP32).max
    verify(x, block)


@pytest.mark.parametrize("source", [FP16, BF16, FP32], ids=label)
@pytest.mark.parametrize("width", [8, 100, 128, 136, 1000, 4096, 16384, 16392])
@pytest.mark.parametrize("block", [(1, 32), (1, 128), (1, -1), (128, 128)], ids=label)
def test_a_norm_gives_the_bits_of_two_calls(device, block, width, source):
    x, weight = draw((2, 5, width), device, source), normal((width,), device, seed=5).to(source)
    x[0, 1], x[0, 2, 3] = 0, torch.inf
    verify(x, block, norm_weight=weight, norm_offset=1.0)


@pytest.mark.parametrize("layout", ["pitched", "transposed", *AWKWARD_LAYOUTS])
def test_a_norm_is_over_rows_in_any_layout(device, layout):
    x = draw((2, 30, 200), device, layout=layout)
    verify(x, (1, 128), norm_weight=normal((200,), device).to(BF16))


def test_a_norm_weight_must_fit_the_rows(device):
    x = draw((4, 8), device)
    with pytest.raises(ValueError, match=r"norm_weight has shape \[4\].*\[C\]"):
        tw.quantize(x, norm_weight=x[:, 0])


@pytest.mark.parametrize("block", [(1, 128), (1, -1)], ids=label)
def test_quotients_beside_a_tie_round_as_a_division_does(device, block):
    """Each row's values lie within two units in the last place of halfway between two codes."""
    codes = torch.arange(126, dtype=torch.uint8, device=device)
    ties = (codes.view(E4M3).float() + (codes + 1).view(E4M3).float()) / 2
    row = torch.cat([ties, ties.new_tensor([448.0, -0.0])])
    scales = uniform((sized(device, cpu=50, gpu=20_000), 1), device, -110, 110).float().exp2()
    x = (scales * row).view(torch.int32).repeat(5, 1)
    x[:, :126] += torch.arange(-2, 3, device=device).repeat_interleave(len(scales))[:, None].int()
    verify(x.view(FP32).repeat(1, 2), block)


def test_known_values(device):
    x = torch.tensor([[896.0, -2.0, 34.0, 38.0], [0.0, 0.0, 0.0, 0.0]], device=device)
    values, scale = tw.quantize(x)
    assert values.float().tolist() == [[448, -1, 16, 20], [0, 0, 0, 0]]  # Ties go to even.
    assert scale.tolist() == [[2], [torch.finfo(FP32).tiny]]


def test_no_rows(device):
    values, scale = tw.quantize(torch.empty(0, 200, device=device))
    assert (values.shape, scale.shape) == ((0, 200), (0, 2))


def test_a_replay_reads_new_inputs(device):
    x = draw((70, 300), device)
    replay = record(lambda: tw.quantize(x, (-1, -1)), device)
    replay()
    x.mul_(0.25)
    assert quantize_trial(x, (-1, -1), E4M3).judge(*replay()) is None


@pytest.mark.parametrize(
    ("a_block", "w_block"), [((1, 128), (128, 128)), ((1, -1), (1, -1)), ((-1, -1),) * 2], ids=label
)
def test_gemm_takes_the_results(device, a_block, w_block):
    a, w = draw((40, 400), device), draw((200, 400), device)
    (a8, a_scale), (w8, w_scale) = tw.quantize(a, a_block), tw.quantize(w, w_block)
    out = tw.gemm(a8, w8.T, a_scale=a_scale, b_scale=w_scale.T)
    exact = a.double() @ w.double().T
    assert (out - exact).norm() <= 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "block", (1, 64)),
        (ValueError, "block", (0, 128)),
        (ValueError, "block", (-2, 128)),
        (ValueError, "dtype", BF16),
        (ValueError, "x", torch.ones(8)),
        (ValueError, "x", torch.ones(1, 1, 8, 8)),
        (ValueError, "x", torch.ones(8, 8, dtype=torch.int32)),
        (ValueError, "x", torch.ones(8, 8, dtype=torch.float64)),
        (ValueError, "backend", "abacus"),
        (TypeError, "x", [[1.0]]),
        (TypeError, "block", 128),
        (TypeError, "dtype", "e4m3"),
    ],
    ids=lambda value: label((*value.shape, value.dtype) if torch.is_tensor(value) else value),
)
def test_bad_arguments(error, name, value):
    x = torch.ones(8, 8)
    with pytest.raises(error, match=rf"\b{name}\b"):
        tw.quantize(**{"x": x} | {name: value})
    assert bits(tw.quantize(x)[0]).eq(0x7E).all()
