"""The paged attention suite, beside FlashAttention-3, torch and our own batch-invariant mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.bench import shared_prefix, unpaged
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
    prefix: int | None = None  # Every request's first so many keys are in the same pages.
    tree: bool = False  # Each request's queries form a binary tree. Its work counts as causal.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool not in POOLS:
            raise ValueError(f"pool is {self.pool!r}, but must be one of {', '.join(POOLS)}")
        if self.pool == "latent" and (self.value_dim or self.dim) > self.dim:
            raise ValueError("in a latent pool V is part of K, so value_dim cannot exceed dim")
        if sum(count for count, _, _ in self.requests) > MOST_REQUESTS:
            raise ValueError(f"requests may number at most {MOST_REQUESTS}")
        if self.prefix and (self.prefix % self.page or self.window):
            raise ValueError("prefix must be a multiple of page, and goes with no window")
        least = (self.prefix or 0) if self.prefix or self.tree else None
        if least is not None and any(kv - q < least for _, q, kv in self.requests):
            raise ValueError("with prefix or tree, each kv_len must count the prefix and its q_len")
        if self.tree and not self.causal:
            raise ValueError("tree takes the place of the causal rule, so causal must be true")

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.cache_dtype or self.dtype

    def lengths(self) -> tuple[list[int], list[int]]:
        """Each request's q_len, and each one's kv_len."""
        each = [request for request in self.requests for _ in range(request[0])]
        return [q_len for _, q_len, _ in each], [kv_len for _, _, kv_len in each]

    def options(self, device: torch.device) -> dict[str, Any]:
        if not self.tree:
            return super().options(device)
        tree = _binary_tree(max(q_len for _, q_len, _ in self.requests))
        rows = torch.cat([tree[:q_len].repeat(count, 1) for count, q_len, _ in self.requests])
        return super().options(device) | {"tree_mask": rows.to(device)}

    def peers_refusal(self) -> str | None:
        return "peers are not timed with a tree" if self.tree else super().peers_refusal()

    def flops(self) -> float:
        return sum(count * self.request_flops(*lengths) for count, *lengths in self.requests)

    def traffic(self) -> float:
        return self._bytes(sum(n * self.keys_read(*lengths) for n, *lengths in self.requests))

    def footprint(self) -> float:
        pages = sum(count * -(-kv_len // self.page) for count, _, kv_len in self.requests)
        table = sum(count for count, _, _ in self.requests) * max(r[2] for r in self.requests)
        return self._bytes((pages + 2) * self.page) + 4 * table / self.page

    def _bytes(self, keys: int) -> float:
        """Of the queries, the output and so many keys, among which the prefix counts once."""
        queries = sum(count * q_len for count, q_len, _ in self.requests)
        repeats = (sum(count for count, _, _ in self.requests) - 1) * (self.prefix or 0)
        return queries * self.query_bytes() + (keys - repeats) * self.key_bytes()

    def key_bytes(self) -> int:
        """Of one token in the cache."""
        columns = self.dim if self.pool == "latent" else self.width
        return (self.kv_heads or self.heads) * columns * self.kv_dtype.itemsize


def _binary_tree(nodes: int) -> torch.Tensor:
    """Each node sees itself and its ancestors. Nodes are numbered level by level."""
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[(node - 1) // 2]
    return sees


def _peers(device: torch.device) -> list[str]:
    fa3 = ["fa3"] if device.type == "cuda" and flash_attention_3() else []
    return [*fa3, "invariant", *unpaged.PEERS[device.type], "cascade"]


def _by_fa3(shape: PagedShape, problems: Sequence[Problem]) -> list[Contender]:
    if refusal := shape.peers_refusal():
        return [Contender("fa3", [], refusal=refusal)]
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


def _problem(shape: PagedShape, device: torch.device, seed: int) -> Problem:
    build = partial(shared_prefix.problem, shape.prefix) if shape.prefix else paged_problem
    return build(
        *shape.lengths(),
        shape.spec(device, seed),
        page_size=shape.page,
        pool=shape.pool,
        cache_dtype=shape.cache_dtype,
        **shape.options(device),
    )


def _prepare(shape: PagedShape, lineup: Lineup, sets: int) -> Case:
    problems = [_problem(shape, lineup.device, seed) for seed in range(sets)]
    contenders = lineup.ours(problems)
    if "fa3" in lineup.peers:
        contenders += _by_fa3(shape, problems)
    if "invariant" in lineup.peers:
        backend = None if lineup.backends[0] == "each" else lineup.backends[0]
        contenders += ours(problems, backend, "invariant", batch_invariant=True)
    for peer in unpaged.PEERS[lineup.device.type]:
        if peer in lineup.peers and not shape.prefix:  # They would need a copy for each request.
            contenders += unpaged.contenders(peer, shape, problems)
    if "cascade" in lineup.peers and shape.prefix:
        contenders.append(shared_prefix.cascade(shape.prefix, problems))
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
