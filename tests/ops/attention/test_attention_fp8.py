"""e4m3 inputs and quantisation scales in the dense and packed calls."""

import pytest
import torch
from cases import BF16, E4M3, FP32, TUNED_DIMS, build, label, ramp, sized, spec_of, uniform
from harness import verify

pytestmark = pytest.mark.parametrize("kind", ["dense", "packed"])

LENGTHS = [(1, 1100), (0, 20), (140, 270)]
SCALES = ("q_scale", "k_scale", "v_scale")


def grouped(device, dims=(128, 128), dtype=E4M3, **fields):
    heads = sized(device, cpu=2, gpu=8)
    return spec_of(device, dims, heads=heads, kv_heads=2, dtype=dtype, **fields)


def by_head(device):
    return {name: uniform([2], device, 0.3, 1.3, seed) for seed, name in enumerate(SCALES)}


@pytest.mark.parametrize("dims", TUNED_DIMS, ids=label)
def test_e4m3_with_a_scale_for_each_head(device, kind, dims):
    problem = build(kind, LENGTHS, grouped(device, dims), causal=True, **by_head(device))
    verify(problem, out_layout=None)
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert problem.operators()[0].startswith("hopper.")


def test_e4m3_with_no_scales_in_decode(device, kind):
    verify(build(kind, [(1, sized(device, cpu=300, gpu=5000))] * 2, grouped(device)))


def test_e4m3_of_odd_sizes_with_other_options(device, kind):
    options = {"softcap": 2.0, "window": (100, 3), "v_scale": 0.5}
    if kind == "dense":
        options["mask"] = uniform([140, 270], device, 0, 1) < 0.7
    for dims in ((64, 64), (37, 21)):
        verify(build(kind, LENGTHS, grouped(device, dims), **options))


@pytest.mark.parametrize("dtype", [E4M3, BF16, FP32], ids=label)
def test_each_scale_alone_in_each_form(device, kind, dtype):
    """The plainest kernels know no scales, and must refuse any one of them."""
    by_request = uniform([2, 2], device, 0.3, 1.7)
    for name, scale in zip(SCALES, (by_request, by_request[0, 0], 0.375), strict=True):
        verify(build(kind, [(3, 40), (70, 140)], grouped(device, dtype=dtype), **{name: scale}))


def test_known_rows(device, kind):
    verify(ramp(kind, [(2, 5)], device, causal=True, v_scale=4.0), rows=[6, 8])


def test_compiled(kind):
    cpu = torch.device("cpu")
    problem = build(kind, [(3, 40)], grouped(cpu), **by_head(cpu) | {"k_scale": 0.5})
    call = torch.compile(problem.call, backend="aot_eager", fullgraph=True)
    out = call(*problem.arguments, **problem.options)
    assert out.dtype == BF16
    assert torch.equal(out, problem.run())
