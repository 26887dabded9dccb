"""The dense attention suite, beside torch's back ends and FlashAttention-3."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tilewright.bench.attention_common import AttentionShape, case_of
from tilewright.bench.attention_peers import by_flash_attention_2, by_sdpa, flash_attention_3
from tilewright.bench.suite import Case, Contender, Lineup, Suite
from tilewright.testing import Problem, dense_problem


@dataclass(frozen=True, kw_only=True)
class DenseShape(AttentionShape):
    batch: int = 1
    seq: int
    kv_seq: int | None = None

    @property
    def lengths(self) -> tuple[int, int]:
        return self.seq, self.kv_seq or self.seq

    def flops(self) -> float:
        return self.batch * self.request_flops(*self.lengths)

    def traffic(self) -> float:
        return self._bytes(self.keys_read(*self.lengths))

    def footprint(self) -> float:
        return self._bytes(self.lengths[1])

    def _bytes(self, keys: int) -> float:
        rows = self.seq * self.heads + keys * (self.kv_heads or self.heads)
        return self.batch * rows * self.width * self.dtype.itemsize


def _peers(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["torch"]
    return ["cudnn", "fa2", *(["fa3"] if flash_attention_3() else [])]


def _rows_first(
    name: str, attend: Callable[..., torch.Tensor], problems: Sequence[Problem]
) -> Contender:
    """A peer that takes, and gives, [batch, row, head, dim]."""

    def call(*tensors: torch.Tensor) -> torch.Tensor:
        return attend(*tensors).transpose(1, 2)

    views = [[tensor.transpose(1, 2) for tensor in problem.arguments] for problem in problems]
    return Contender(name, [partial(call, *tensors) for tensors in views])


def _by_peer(name: str, shape: DenseShape, problems: Sequence[Problem]) -> Contender:
    if name == "fa3":
        attend = partial(flash_attention_3().flash_attn_func, **shape.fa3_options())
        return _rows_first(name, attend, problems)
    public = by_sdpa(name, shape, [problem.arguments for problem in problems])
    if name == "fa2" and public.refusal and not shape.softcap:
        return _rows_first(
            name,
            lambda *qkv: by_flash_attention_2(shape, *qkv, None, None, *shape.lengths),
            problems,
        )
    return public


def _prepare(shape: DenseShape, lineup: Lineup, sets: int) -> Case:
    problems = [
        dense_problem(
            shape.batch, *shape.lengths, shape.spec(lineup.device, seed), **shape.options()
        )
        for seed in range(sets)
    ]
    contenders = lineup.ours(problems)
    contenders += [_by_peer(peer, shape, problems) for peer in lineup.peers]
    return case_of(problems[0], contenders)


SUITE = Suite(
    name="attention",
    shape_type=DenseShape,
    prepare=_prepare,
    peers=_peers,
    probes={
        "cpu": DenseShape(name="probe", heads=1, seq=1, dim=8),
        "cuda": DenseShape(name="probe", heads=32, kv_heads=8, seq=512, dim=128, causal=True),
    },
)
