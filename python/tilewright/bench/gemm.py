"""The dense GEMM suite, beside cuBLAS as torch calls it, and other libraries' int4 kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import tilewright
from tilewright.bench import int4_peers
from tilewright.bench.product_common import PACKED_SCHEMES, ProductShape, by_row, case_of
from tilewright.bench.suite import Call, Case, Contender, Lineup, PairCase, Suite
from tilewright.testing import Product, gemm_problem
from tilewright.testing.trials import Trial, gemm_quantize_trial

_ROWS_TO_CHECK = 256

# DeepGEMM 2.6.1, built with CUDA 13.0, in windows of 80 ms: bf16, then fp8 with block scales.
_DEEPGEMM_MICROSECONDS = {
    "square-1k": (6.8, 5.0),
    "square-2k": (29.1, 16.4),
    "square-4k": (221.7, 109.6),
    "square-8k": (1634.2, 860.3),
    "wave-fit": (494.7, 282.5),
    "qkv-1": (19.7, 12.1),
    "out-16": (14.2, 9.0),
    "up-16": (81.2, 44.5),
    "down-64": (43.6, 25.0),
    "qkv-128": (21.4, 12.1),
    "down-320": (109.1, 60.8),
    "qkv-1100": (97.2, 53.8),
    "up-4096": (1497.4, 756.6),
}
# The best of Humming, Machete, Marlin and torch's int4 kernel, in groups of 128, by M.
_INT4_MICROSECONDS = {
    "qkv": {1: 9.3, 16: 11.0, 64: 13.5, 256: 24.2, 4096: 297.9},
    "up": {1: 24.8, 16: 26.7, 64: 36.0, 256: 97.1, 4096: 1385.5},
    "down": {1: 15.6, 16: 17.5, 64: 22.0, 256: 54.5, 4096: 692.6},
}


@dataclass(frozen=True, kw_only=True)
class GemmShape(ProductShape):
    m: int
    quantized: bool | None = None  # Under SwiGLU, and rounded to e4m3 for the next product.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantized and (self.n % 2 or self.weights in PACKED_SCHEMES):
            raise ValueError("quantized needs an even n, and weights of 8 bits or more")

    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    def traffic(self) -> float:
        spared = 1.5 * self.m * self.n if self.quantized else 0
        return self.bytes_of(self.m, 1) - spared


def _as_cublas_reads(scales: torch.Tensor, multiple: int = 1) -> torch.Tensor:
    """Block scales in column-major order, with the rows padded to a multiple."""
    rows, columns = scales.shape
    padded = scales.new_zeros(columns, rows + -rows % multiple).T
    padded[:rows] = scales
    return padded


def _scaled_by_torch(problem: Product, kind: str) -> Call:
    a_scale, b_scale = problem.options["a_scale"], problem.options["b_scale"]
    recipes = functional.ScalingType
    a_recipe = b_recipe = recipes.RowWise if kind == "line" else recipes.TensorWise
    if kind == "block":  # cuBLAS is not charged for this change of layout.
        a_recipe, b_recipe = recipes.BlockWise1x128, recipes.BlockWise128x128
        a_scale, b_scale = _as_cublas_reads(a_scale), _as_cublas_reads(b_scale, multiple=4)
    a, b = problem.arguments
    arguments = (a, b, a_scale, a_recipe, b_scale, b_recipe)
    return partial(functional.scaled_mm, *arguments, use_fast_accum=False)


def _by_torch(name: str, shape: GemmShape, problems: list[Product]) -> Contender:
    if shape.scale_kind is None:
        multiply = torch._int_mm if shape.dtype == torch.int8 else torch.mm
        return Contender(name, [partial(multiply, *p.arguments) for p in problems])
    if problems[0].a.is_cpu:
        return Contender(name, [], refusal="scaled_mm needs a GPU")
    return Contender(name, [_scaled_by_torch(problem, shape.scale_kind) for problem in problems])


@dataclass(frozen=True)
class _RoundingJudge:
    trial: Trial

    def fault(self, out: Any, /, *, strict: bool) -> str | None:
        return self.trial.judge(*out)


def _in_two_calls(problem: Product) -> tuple[torch.Tensor, torch.Tensor]:
    return tilewright.quantize(problem.run())


def _quantized_case(plain: list[Product], lineup: Lineup) -> Case:
    problems = [problem.with_options(gated=True, activation="silu") for problem in plain]
    trials = [gemm_quantize_trial(problem) for problem in problems]
    contenders = lineup.ours([trial.problem for trial in trials])
    if "separate" in lineup.peers:
        contenders.append(Contender("separate", [partial(_in_two_calls, p) for p in problems]))
    return PairCase(contenders, lambda: _RoundingJudge(trials[0]))


def _prepare(shape: GemmShape, lineup: Lineup, sets: int) -> Case:
    problems = [
        gemm_problem(shape.m, shape.n, shape.k, shape.operands(lineup.device, seed))
        for seed in range(sets)
    ]
    if shape.quantized:
        return _quantized_case(problems, lineup)
    contenders = lineup.ours(problems)
    for peer in lineup.peers:
        if peer in ("torch", "cublas") and not shape.weights:
            contenders.append(_by_torch(peer, shape, problems))
        elif peer in int4_peers.PEERS and shape.weights in ("int4", "int4-zeros"):
            contenders.append(int4_peers.contender(peer, problems))
    return case_of(problems[0], contenders, _ROWS_TO_CHECK)


def _peers(device: torch.device) -> list[str]:
    others = ["torch"] if device.type == "cpu" else ["cublas", *int4_peers.installed()]
    return [*others, "separate"]


SUITE = Suite(
    name="gemm",
    shape_type=GemmShape,
    prepare=_prepare,
    peers=_peers,
    probes={
        "cpu": GemmShape(name="probe", m=1, n=8, k=8),
        "cuda": GemmShape(name="probe", m=16, n=1024, k=1024),
    },
    recorded={
        "deepgemm": by_row(_DEEPGEMM_MICROSECONDS),
        "best-int4": {
            f"{layer}-{m}-int4": time
            for layer, times in _INT4_MICROSECONDS.items()
            for m, time in times.items()
        },
    },
)
