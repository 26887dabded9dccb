"""No GPU operator takes narrow weights or blocks of 32 yet, so each of them must refuse those."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3
from harness import needs_cuda_build
from schemes import SCHEMES

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright._native import library
from tilewright.testing import Operands, expert_layer, gemm_problem, grouped_problem, routed_layer
from tilewright.testing.invocation import PlainCall

PACKED, WIDENING, SMALL = "4-bit weights", "8-bit weights under", "blocks of 32"
BLOCKS = Operands(dtype=E4M3, scales=("block", "block"))
KINDS = {
    "int4": (Operands(scheme=SCHEMES["int4-128"]), PACKED),
    "nvfp4": (Operands(scheme=SCHEMES["nvfp4"]), PACKED),
    "int8": (Operands(b_dtype=torch.int8, scales=(None, "line")), WIDENING),
    "e4m3": (Operands(b_dtype=E4M3, scales=(None, "block")), WIDENING),
    "blocks": (replace(BLOCKS, scale_block=32), SMALL),
}


def problems_of(kind, device):
    operands = replace(KINDS[kind][0], device=device)
    yield from (gemm_problem(m, 256, 256, operands) for m in (0, 1, 300))
    yield grouped_problem([1, 2], 256, 256, operands)
    if kind == "blocks":
        yield gemm_problem(4, 256, 32, operands)  # The blocks differ along N alone.
        yield gemm_problem(4, 256, 256, replace(operands, scales=("block", "line")))
        x = torch.ones(64, 64, device=device)
        yield from (PlainCall(tw.quantize, (x,), {"block": b}) for b in [(1, 32), (32, 1)])
        operands = replace(operands, dtype=BF16, b_dtype=E4M3, scales=(None, "block"))
    else:
        yield gemm_problem(1, 256, 256, operands, norm_weight=torch.ones(256, device=device))
    for build in (expert_layer, routed_layer):
        yield build(2, 4, 2, 256, 128, operands, weight_only=kind != "blocks")


def inquiry(problem):
    return Inquiry(problem.call, *problem.arguments, **problem.options)


each_gpu = pytest.mark.parametrize("target", [x for x in library.target_names() if x != "cpu"])


@needs_cuda_build
@each_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_operator_refuses(kind, target):
    for problem in problems_of(kind, "cpu"):
        asked = inquiry(problem)
        assert asked.operators("cpu"), problem
        assert asked.operators(target) == [], problem
        assert any(KINDS[kind][1] in line for line in asked.explain(target)), problem
        with pytest.raises(ValueError, match=KINDS[kind][1]):
            asked.workspace_size(target)


@needs_cuda_build
@each_gpu
def test_what_fits_one_block_of_32_is_not_refused(target):
    assert inquiry(gemm_problem(4, 32, 32, KINDS["blocks"][0])).operators(target)
    for block in [(-1, -1), (1, 32)]:
        assert Inquiry(tw.quantize, torch.ones(32, 32), block).operators(target)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_call_raises(kind):
    for problem in problems_of(kind, "cuda"):
        with pytest.raises(ValueError, match=KINDS[kind][1]):
            problem.run()
