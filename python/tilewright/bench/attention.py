"""The dense attention suite, beside torch's back ends and FlashAttention-3."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.bench.attention_common import AttentionShape, case_of
from tilewright.bench.attention_peers import by_flash_attention_2, by_sdpa, flash_attention_3
from tilewright.bench.suite import Case, Contender, Lineup, Suite
from tilewright.testing import Problem, dense_problem

_MASK_BLOCK = 128


@dataclass(frozen=True, kw_only=True)
class DenseShape(AttentionShape):
    batch: int = 1
    seq: int
    kv_seq: int | None = None
    documents: int | None = None  # A bool mask parts each request into so many causal texts.
    padding: int | None = None  # A bool mask hides so many last keys.
    block_stride: int | None = None  # A bool mask shows one block of keys in so many.
    float_mask: bool = False  # That mask is 0 and -inf instead.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._mask_kinds:
            if self.float_mask:
                raise ValueError("float_mask needs documents, padding or block_stride")
            return
        if self.causal or self.window or self._mask_kinds > 1 or (self.kv_seq and not self.padding):
            raise ValueError("a mask goes with no causal, window or other mask, and no kv_seq")
        if self.seq % (self.documents or 1) or (self.padding or 0) >= self.lengths[1]:
            raise ValueError("documents must divide seq, and padding must leave a key")
        if self.block_stride and self.seq % (_MASK_BLOCK * self.block_stride):
            raise ValueError(f"{_MASK_BLOCK} times block_stride must divide seq")

    @property
    def _mask_kinds(self) -> int:
        return sum(map(bool, (self.documents, self.padding, self.block_stride)))

    def _masks(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Each request has its own, which its heads share."""
        keys = torch.arange(self.lengths[1], device=device)
        if self.documents:
            text = keys // (self.seq // self.documents)
            mask = (text[:, None] == text) & (keys[:, None] >= keys)
        elif self.block_stride:
            phase = keys // _MASK_BLOCK % self.block_stride
            mask = phase[:, None] == phase
        elif self.padding:
            mask = keys < len(keys) - self.padding
        else:
            return {}
        if self.float_mask:
            mask = torch.where(mask, 0.0, -torch.inf).to(self._mask_dtype)
        return {"mask": mask.repeat(self.batch, 1, 1, 1)}

    @property
    def _mask_dtype(self) -> torch.dtype:
        if not self.float_mask:
            return torch.bool
        return self.dtype if self.dtype.itemsize > 1 else torch.bfloat16

    def options(self, device: torch.device) -> dict[str, Any]:
        return super().options(device) | self._masks(device)

    def peers_refusal(self) -> str | None:
        return "peers are not timed with a mask" if self._mask_kinds else super().peers_refusal()

    @property
    def lengths(self) -> tuple[int, int]:
        return self.seq, self.kv_seq or self.seq

    def flops(self) -> float:
        if self.documents:
            pairs = self.seq * (self.seq // self.documents + 1) / 2
            return 2.0 * self.batch * pairs * self.heads * self.width
        keys = (self.lengths[1] - (self.padding or 0)) // (self.block_stride or 1)
        return self.batch * self.request_flops(self.seq, keys)

    def traffic(self) -> float:
        return self._bytes(self.keys_read(*self.lengths))

    def footprint(self) -> float:
        return self._bytes(self.lengths[1])

    def _bytes(self, keys: int) -> float:
        key_bytes = (self.kv_heads or self.heads) * self.width * self.dtype.itemsize
        mask_rows = 1 if self.padding else self.seq if self._mask_kinds else 0
        mask_bytes = mask_rows * self.lengths[1] * self._mask_dtype.itemsize
        return self.batch * (self.seq * self.query_bytes() + keys * key_bytes + mask_bytes)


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
    if refusal := shape.peers_refusal():
        return Contender(name, [], refusal=refusal)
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
    options = shape.options(lineup.device)
    problems = [
        dense_problem(shape.batch, *shape.lengths, shape.spec(lineup.device, seed), **options)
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
    # FlexAttention, compiled, with its block mask made at no charge.
    recorded={"flex": {"documents-8k": 268.0}},
)
