"""The dense attention suite, beside torch's back ends and FlashAttention-3."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.bench.attention_common import AttentionShape, case_of, flash_attention_3
from tilewright.bench.suite import Case, Contender, Lineup, Suite, ours
from tilewright.testing import Problem, dense_problem

# On the CPU, torch's flash back end is the one that it picks by default.
_TORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "torch": SDPBackend.FLASH_ATTENTION,
}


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


def _by_torch(name: str, shape: DenseShape, problems: Sequence[Problem]) -> Contender:
    q_len, kv_len = shape.lengths
    causal = shape.causal and q_len > 1  # A lone query sees every key.
    if shape.window or shape.softcap:
        return Contender(name, [], refusal="torch has no window or softcap")
    if causal and q_len != kv_len:
        return Contender(name, [], refusal="torch aligns a causal mask with the first key")
    grouped = problems[0].heads != problems[0].kv_heads
    attend = partial(
        scaled_dot_product_attention, is_causal=causal, scale=shape.scale, enable_gqa=grouped
    )
    calls = [partial(attend, problem.q, problem.k, problem.v) for problem in problems]
    return Contender(name, calls, context=partial(sdpa_kernel, _TORCH_BACKENDS[name]))


def _by_fa3(shape: DenseShape, problems: Sequence[Problem]) -> Contender:
    attend = partial(flash_attention_3().flash_attn_func, **shape.fa3_options())

    def call(*tensors: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = attend(*tensors)
        return out.transpose(1, 2)

    views = [[tensor.transpose(1, 2) for tensor in (p.q, p.k, p.v)] for p in problems]
    return Contender("fa3", [partial(call, *tensors) for tensors in views])


def _prepare(shape: DenseShape, lineup: Lineup, sets: int) -> Case:
    problems = [
        dense_problem(
            shape.batch, *shape.lengths, shape.spec(lineup.device, seed), **shape.options()
        )
        for seed in range(sets)
    ]
    contenders = [one for backend in lineup.backends for one in ours(problems, backend)]
    contenders += [
        _by_fa3(shape, problems) if peer == "fa3" else _by_torch(peer, shape, problems)
        for peer in lineup.peers
    ]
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
