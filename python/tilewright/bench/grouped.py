"""The grouped GEMM suite, beside torch's `_grouped_mm`."""

from dataclasses import dataclass
from functools import partial

import torch

from tilewright._measuring.groups import group_sizes
from tilewright.bench.product_common import ProductShape, by_row, case_of
from tilewright.bench.suite import Case, Contender, Lineup, Suite
from tilewright.testing import Product, grouped_problem

MOST_GROUPS = 65_536
MOST_ROWS = 1 << 24
_ROWS_TO_CHECK = 128

# DeepGEMM 2.6.1, built with CUDA 13.0, in windows of 80 ms: bf16, then fp8 with block scales.
# It was given each group already padded to a multiple of 128 rows.
_DEEPGEMM_MICROSECONDS = {
    "narrow-12": (9.1, 6.7),
    "qwen3-up-decode": (259.9, 136.7),
    "qwen3-up-mid": (347.6, 178.0),
    "qwen3-up-prefill": (523.2, 281.3),
    "qwen3-down-prefill": (263.6, 162.2),
    "mixtral-up-decode": (689.0, 365.0),
    "mixtral-down-prefill": (1572.4, 850.9),
    "deepseek-up-prefill": (1682.8, 963.5),
    "gptoss-up-mid": (409.7, 242.7),
}


@dataclass(frozen=True, kw_only=True)
class GroupedShape(ProductShape):
    groups: int
    rows: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.groups > MOST_GROUPS or self.rows > MOST_ROWS:
            raise ValueError(f"there may be at most {MOST_GROUPS} groups and {MOST_ROWS} rows")

    def flops(self) -> float:
        return 2.0 * self.rows * self.n * self.k

    def traffic(self) -> float:
        return self.bytes_of(self.rows, self.groups - group_sizes(self.groups, self.rows).count(0))

    def footprint(self) -> float:
        return self.bytes_of(self.rows, self.groups)


def _by_torch(problems: list[Product]) -> Contender:
    a = problems[0].a
    if a.is_cuda and (a.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] < 9):
        # Otherwise it loops over the groups on the host, which no graph can capture.
        return Contender("torch", [], refusal="its kernel is only for bf16, from Hopper on")
    return Contender("torch", [partial(torch._grouped_mm, *p.arguments) for p in problems])


def _prepare(shape: GroupedShape, lineup: Lineup, sets: int) -> Case:
    sizes = group_sizes(shape.groups, shape.rows)
    problems = [
        grouped_problem(sizes, shape.n, shape.k, shape.operands(lineup.device, seed))
        for seed in range(sets)
    ]
    contenders = lineup.ours(problems)
    if lineup.peers and not shape.scale_kind and not shape.weights:
        contenders.append(_by_torch(problems))
    return case_of(problems[0], contenders, _ROWS_TO_CHECK)


SUITE = Suite(
    name="grouped",
    shape_type=GroupedShape,
    prepare=_prepare,
    peers=lambda _: ["torch"],
    probes={
        "cpu": GroupedShape(name="probe", groups=2, rows=2, n=8, k=8),
        "cuda": GroupedShape(name="probe", groups=8, rows=64, n=512, k=512),
    },
    recorded={"deepgemm": by_row(_DEEPGEMM_MICROSECONDS)},
)
