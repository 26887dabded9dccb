"""The paged attention suite, beside FlashAttention-3, torch and our own batch-invariant mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tilewright.bench import unpaged
from tilewright.bench.attention_common import AttentionShape, case_of
from tilewright.bench.attention_peers import flash_attention_3
from tilewright.bench.suite import Case, Contender, Lineup, Suite, ours
from tilewright.testing import Problem, paged_problem
from tilewright.testing.builders import POOLS
from tilewright.testing.memory import bits

MOST_REQUESTS = 65_536

# FlashAttention-3 at 0251105a, built with CUDA 13.0: the better of its own choice of splits and
# none, with its scheduling kernel, in windows of 25 to 40 ms.
_FA3_MICROSECONDS = {
    "decode-1x4k": 17.3,
    "decode-1x128k": 191.7,
    "decode-16x2k": 53.6,
    "decode-64x4k": 363.5,
    "decode-256x512": 201.2,
    "decode-tp8": 59.8,
    "decode-skewed": 176.7,
    "speculative": 190.7,
    "mixed-small": 15.1,
    "mixed-chunked": 747.5,
    "prefill-8x2k": 588.6,
}


@dataclass(frozen=True, kw_only=True)
class PagedShape(AttentionShape):
    requests: tuple[tuple[int, int, int], ...]  # Each is a count, a q_len and a kv_len.
    page: int = 16
    pool: str = "token_major"
    cache_dtype: torch.dtype | None = None
    causal: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool not in POOLS:
            raise ValueError(f"pool is {self.pool!r}, but must be one of {', '.join(POOLS)}")
        if self.pool == "latent" and (self.value_dim or self.dim) > self.dim:
            raise ValueError("in a latent pool V is part of K, so value_dim cannot exceed dim")
        if sum(count for count, _, _ in self.requests) > MOST_REQUESTS:
            raise ValueError(f"requests may number at most {MOST_REQUESTS}")

    def flops(self) -> float:
        return sum(count * self.request_flops(*lengths) for count, *lengths in self.requests)

    def traffic(self) -> float:
        return self._bytes(sum(n * self.keys_read(*lengths) for n, *lengths in self.requests))

    def footprint(self) -> float:
        pages = sum(count * -(-kv_len // self.page) for count, _, kv_len in self.requests)
        table = sum(count for count, _, _ in self.requests) * max(r[2] for r in self.requests)
        return self._bytes((pages + 2) * self.page) + 4 * table / self.page

    def _bytes(self, keys: int) -> float:
        queries = self.heads * sum(count * q_len for count, q_len, _ in self.requests)
        query_bytes = self.dim * self.dtype.itemsize
        out_bytes = (self.value_dim or self.dim) * max(self.dtype.itemsize, 2)
        columns = (self.kv_heads or self.heads) * (
            self.dim if self.pool == "latent" else self.width
        )
        cache_bytes = keys * columns * (self.cache_dtype or self.dtype).itemsize
        return queries * (query_bytes + out_bytes) + cache_bytes


def _peers(device: torch.device) -> list[str]:
    fa3 = ["fa3"] if device.type == "cuda" and flash_attention_3() else []
    return [*fa3, "invariant", *unpaged.PEERS[device.type]]


def _by_fa3(shape: PagedShape, problems: Sequence[Problem]) -> list[Contender]:
    for problem in problems:  # It may read the unused end of a page, and unused table entries.
        problem.indices[2].clamp_(min=0)
        for cache in (bits(problem.k), bits(problem.v)):
            cache.masked_fill_(cache == -1, 0)
    attend = partial(
        flash_attention_3().flash_attn_with_kvcache,
        max_seqlen_q=max(q_len for _, q_len, _ in shape.requests),
        **shape.fa3_options(),
    )
    names = ("cu_seqlens_q", "cache_seqlens", "page_table")
    calls = [
        partial(attend, p.q, p.k, p.v, **dict(zip(names, p.indices, strict=True))) for p in problems
    ]
    return [Contender("fa3", [partial(c, num_splits=splits) for c in calls]) for splits in (0, 1)]


def _prepare(shape: PagedShape, lineup: Lineup, sets: int) -> Case:
    lengths = [lengths for count, *lengths in shape.requests for _ in range(count)]
    q_lens, kv_lens = zip(*lengths, strict=True)
    problems = [
        paged_problem(
            q_lens,
            kv_lens,
            shape.spec(lineup.device, seed),
            page_size=shape.page,
            pool=shape.pool,
            cache_dtype=shape.cache_dtype,
            **shape.options(),
        )
        for seed in range(sets)
    ]
    contenders = lineup.ours(problems)
    if "fa3" in lineup.peers:
        contenders += _by_fa3(shape, problems)
    if "invariant" in lineup.peers:
        backend = None if lineup.backends[0] == "each" else lineup.backends[0]
        contenders += ours(problems, backend, "invariant", batch_invariant=True)
    for peer in unpaged.PEERS[lineup.device.type]:
        if peer in lineup.peers:
            contenders += unpaged.contenders(peer, shape, problems)
    return case_of(problems[0], contenders)


SUITE = Suite(
    name="paged",
    shape_type=PagedShape,
    prepare=_prepare,
    peers=_peers,
    probes={
        "cpu": PagedShape(name="probe", heads=1, dim=8, requests=((1, 1, 1),)),
        "cuda": PagedShape(name="probe", heads=32, kv_heads=8, dim=128, requests=((4, 1, 2048),)),
    },
    recorded={"fa3": _FA3_MICROSECONDS},
)
