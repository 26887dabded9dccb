"""Which operators a GPU has for narrow weights. Nothing runs, so no GPU is needed."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label
from harness import needs_cuda_build
from product_cases import operands, with_norm
from schemes import KINDS, checkpoint

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright._native import library
from tilewright.testing import (
    ExpertLayer,
    Product,
    RoutedLayer,
    expert_layer,
    gemm_problem,
    grouped_problem,
    routed_layer,
)
from tilewright.testing.invocation import PlainCall

pytestmark = needs_cuda_build


def choice(problem, target):
    asked = Inquiry(problem.call, *problem.arguments, **problem.options)
    found = [each for each in asked.operators(target) if not each.never_run]
    assert found, "\n".join([f"{target}: {problem}", *asked.explain(target)])
    return found[0]


def assert_on_every_gpu(problem):
    for target in library.target_names():
        assert target == "cpu" or choice(problem, target).backend != "reference"


def products(stored):
    """With aligned sizes, and with those that only a kernel for any problem takes."""
    for n, out_dtype in ((256, None), (67, FP32)):
        yield from (gemm_problem(m, n, 256, stored, out_dtype=out_dtype) for m in (1, 300))
        yield grouped_problem([1, 2], n, 256, stored, out_dtype=out_dtype)
    yield gemm_problem(3, 64, 128, replace(stored, layouts=("misaligned", "odd_rows")), batch=2)


@pytest.mark.parametrize("kind", KINDS)
def test_every_gpu_takes_every_kind(kind):
    is_packed = "scheme" in KINDS[kind]
    for dtype in (BF16, FP16, FP32) if is_packed else (BF16, FP16):
        stored = operands("cpu", dtype=dtype, **KINDS[kind])
        problems = [*products(stored), with_norm(gemm_problem(1, 256, 256, stored, gated=True))]
        for build in () if kind.endswith("tensor") else (expert_layer, routed_layer):
            problems.append(build(2, 4, 2, 256, 128, stored, weight_only=not is_packed))
        for problem in problems:
            assert_on_every_gpu(problem)


def test_every_gpu_takes_blocks_of_32():
    stored, x = operands("cpu", "e4m3-blocks", scale_block=32), torch.ones(64, 64)
    for problem in (
        *products(stored),
        gemm_problem(4, 256, 32, stored),  # The blocks differ along N alone.
        gemm_problem(4, 256, 256, replace(stored, scales=("block", "line"))),
        *(PlainCall(tw.quantize, (x,), {"block": block}) for block in [(1, 32), (32, 1)]),
        expert_layer(2, 4, 2, 256, 128, operands("cpu", **KINDS["e4m3-32"])),
        routed_layer(2, 4, 2, 256, 128, operands("cpu", **KINDS["e4m3-32"])),
    ):
        assert_on_every_gpu(problem)


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def weights_of(kind, *shape):
    """Weights [N, K] or [E, N, K] with no memory, and the scale of 8-bit ones."""
    fields, (*experts, n, k) = KINDS[kind], shape
    if scheme := fields.get("scheme"):
        like = checkpoint((1, 256), scheme).pack()
        groups = (*experts, k // scheme.group_size(k), n)
        shapes = {"codes": (*experts, n, k // 2), "global_scale": (), "order": (k,)}
        parts = {
            name: empty(*shapes.get(name, groups), dtype=tensor.dtype)
            for name, tensor in like.tensors().items()
        }
        return tw.PackedWeights(like.format, k, **parts), None
    side = fields["scale_block"]
    blocks = {"tensor": (1, 1), "line": (n, 1), "block": (-(-n // side), -(-k // side))}
    scale = empty(*experts, *blocks[fields["scales"][1]], dtype=FP32)
    return empty(*shape, dtype=fields["b_dtype"]), scale


IN_FP16 = ["int4-128", "int4-32-zeros-shuffled", "int4-rows-zeros", "nvfp4"]
IN_FP16 += ["int8-line", "e4m3-line"]
served = pytest.mark.parametrize(
    ("kind", "dtype"), [*((x, BF16) for x in KINDS), *((x, FP16) for x in IN_FP16)], ids=label
)
ROWS = [1, 8, 16, 33, 64, 65, 256, 4096]
# N and K of the linear layers of Llama 3 8B, and of attention in Qwen3-30B-A3B and gpt-oss.
LINEAR = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (5120, 2048), (2048, 4096)]
LINEAR += [(5120, 2880), (2880, 4096)]
# The experts, top_k, the hidden size and an expert's width, of Qwen3-30B-A3B and gpt-oss-120b.
LAYERS = [(128, 8, 2048, 768), (128, 4, 2880, 2880)]


def divides(kind, k):
    return "scheme" not in KINDS[kind] or k % KINDS[kind]["scheme"].group_size(k) == 0


def assert_on_hopper(problem):
    name = choice(problem, "90a").name
    assert name.startswith("hopper."), f"{name} takes {problem}"


def test_every_launch_of_a_skinny_gemm_has_a_k_block_for_each_split():
    """The last launch has 2 rows, and so 2 deep k-blocks. A split without one would never end."""
    w, _ = weights_of("nvfp4", 320, 416)
    for rows, takes in ((128, True), (130, False)):
        asked = Inquiry(tw.gemm, empty(rows, 416, dtype=BF16), w)
        assert ("hopper.skinny.split4" in {x.name for x in asked.operators("90a")}) == takes


@served
def test_hopper_kernels_take_the_linear_layers_of_served_models(kind, dtype):
    for n, k in (size for size in LINEAR if divides(kind, size[1])):
        w, scale = weights_of(kind, n, k)
        b, options = (w, {}) if scale is None else (w.T, {"b_scale": scale.T})
        norm = {"norm_weight": empty(k, dtype=dtype), "gated": True, "activation": "silu"}
        for m in ROWS:
            for fused in ({}, norm, {"c": empty(m, n, dtype=dtype)}):
                assert_on_hopper(Product(empty(m, k, dtype=dtype), b, None, options | fused))


@served
def test_hopper_kernels_take_the_experts_of_served_models(kind, dtype):
    for experts, top_k, hidden, width in (size for size in LAYERS if divides(kind, size[2])):
        up, up_scale = weights_of(kind, experts, 2 * width, hidden)
        down, down_scale = weights_of(kind, experts, hidden, width)
        options = {"gate_up_scale": up_scale, "down_scale": down_scale, "interleaved": top_k == 4}
        options["weight_only"] = up_scale is not None
        for m in ROWS:
            x, logits = empty(m, hidden, dtype=dtype), empty(m, experts, dtype=dtype)
            choices = empty(m, top_k, dtype=torch.int32), empty(m, top_k, dtype=FP32)
            assert_on_hopper(ExpertLayer(x, up, down, *choices, options))
            assert_on_hopper(RoutedLayer(x, logits, up, down, options | {"top_k": top_k}))


@pytest.mark.parametrize("m", ROWS)
def test_hopper_kernels_take_fp8_in_blocks_of_32(m):
    w, scale = weights_of("e4m3-32", 4096, 4096)
    scales = {"a_scale": empty(m, 128, dtype=FP32), "b_scale": scale.T}
    assert_on_hopper(Product(empty(m, 4096, dtype=E4M3), w.T, None, scales))
