"""`rms_norm` rounds fp64's answer once, and adds to its residual exactly."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal
from harness import record, verify_with_reference

import tilewright as tw
from tilewright.stress.dice import Dice
from tilewright.stress.rms_norm_cases import rms_norm
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.rms_norm import rms_norm_trial

FLOATS = [FP16, BF16, FP32]


def inputs(device, shape=(5, 200), dtype=BF16):
    """x, the weight and a residual."""
    return [
        normal(size, device, dtype, seed) for seed, size in enumerate((shape, shape[-1:], shape))
    ]


def test_known_values(device):
    x, weight = (
        torch.tensor([[3.0, 4], [0, 0]], device=device),
        torch.tensor([1.0, -3], device=device),
    )
    residual = torch.tensor([[-2.0, 3], [0, 0]], device=device)
    out = tw.rms_norm(x, weight, eps=75, residual=residual, weight_offset=1.0)
    assert residual.tolist() == [[1, 7], [0, 0]]
    torch.testing.assert_close(out, out.new_tensor([[0.2, -1.4], [0, 0]]))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", [1, 7, 16, 128, 129, 576, 2880, 4096, 16384, 16392, 40001])
def test_widths(device, width, adds):
    x, weight, residual = inputs(device, (19, width))
    verify_with_reference(rms_norm_trial(x, weight, residual=residual if adds else None))


@pytest.mark.parametrize("other", FLOATS, ids=label)
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("width", [200, 17000])
def test_types(device, width, dtype, other):
    x, weight, residual = inputs(device, (3, width), dtype)
    verify_with_reference(rms_norm_trial(x, weight.to(other), weight_offset=1.0))
    verify_with_reference(rms_norm_trial(x, weight, residual=residual.to(other)))
    verify_with_reference(rms_norm_trial(x, None, out_dtype=other))


@pytest.mark.parametrize("layout", ["padded", "transposed", *AWKWARD_LAYOUTS])
def test_heads_in_any_layout(device, layout):
    x, weight, residual = inputs(device, (7, 3, 64))
    weight = guarded(weight, "every_other_column")
    verify_with_reference(rms_norm_trial(guarded(x, layout), weight, residual=residual))
    verify_with_reference(rms_norm_trial(x, weight, residual=residual, layout=layout))


@pytest.mark.parametrize("seed", range(20))
def test_random_cases(device, seed):
    verify_with_reference(rms_norm(Dice(f"rms_norm {seed}", device)))


def test_squares_that_overflow_fp16_and_rows_that_are_not_finite(device):
    x, weight, _ = inputs(device, dtype=FP16)
    x[0] *= 10000
    x[1, 5], x[3, 199] = math.nan, math.inf
    verify_with_reference(rms_norm_trial(x, weight))
    assert tw.rms_norm(x, weight).isfinite().all(dim=1).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)], ids=label)
def test_empty_tensors(device, shape):
    x, weight, residual = inputs(device, shape)
    assert tw.rms_norm(x, weight, residual=residual).shape == shape


@pytest.mark.parametrize("width", [128, 4096])
def test_a_row_does_not_depend_on_its_batch(device, width):
    x, weight, _ = inputs(device, (300, width), FP32)
    assert tw.rms_norm(x, weight)[77:78].equal(tw.rms_norm(x[77:78], weight))


def test_a_graph_adds_again(device):
    x, residual = torch.ones(2, 4, 64, device=device)
    replay = record(lambda: tw.rms_norm(x, None, residual=residual), device)
    residual.zero_()
    for _ in range(3):
        out = replay()
    assert (residual == 3).all()
    torch.testing.assert_close(out, x)


@pytest.mark.parametrize("adds", [False, True])
def test_under_torch_compile(device, adds):
    x, weight, residual = inputs(device)
    ours, theirs = (residual.clone() if adds else None for _ in range(2))
    compiled = torch.compile(tw.rms_norm, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(x, weight, residual=theirs).equal(tw.rms_norm(x, weight, residual=ours))
    assert not adds or (theirs.equal(ours) and not ours.equal(residual))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda given: given["x"][0]),
        ("x", lambda given: given["x"].to(E4M3)),
        ("weight", lambda given: given["weight"][1:]),
        ("weight", lambda given: given["weight"][None]),
        ("weight", lambda given: given["weight"].double()),
        ("residual", lambda given: given["residual"][1:]),
        ("residual", lambda given: given["residual"][:1].expand(5, 200)),
        ("residual", lambda given: given["x"]),
        ("out", lambda given: given["residual"]),
        ("out", lambda given: given["x"].T.clone()),
        ("eps", lambda _: -1.0),
        ("eps", lambda _: math.nan),
        ("weight_offset", lambda _: math.inf),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, name, change):
    given = dict(zip(("x", "weight", "residual"), inputs(device), strict=True))
    before = given["residual"].clone()
    with pytest.raises(ValueError, match=name):
        tw.rms_norm(**given | {name: change(given)})
    assert given["residual"].equal(before)


def test_an_offset_needs_a_weight():
    with pytest.raises(ValueError, match="weight_offset"):
        tw.rms_norm(torch.ones(2, 8), None, weight_offset=1.0)
