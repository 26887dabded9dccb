"""The suite of `append_attention`, beside our own separate calls for the same work."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

import tilewright
from tilewright.bench.paged import PagedShape
from tilewright.bench.suite import Case, Contender, Lineup, Suite
from tilewright.testing import Sample
from tilewright.testing.append_accuracy import AppendExpectation
from tilewright.testing.append_problem import AppendProblem, append_problem


@dataclass(frozen=True, kw_only=True)
class AppendShape(PagedShape):
    norms: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool == "latent":
            raise ValueError("pool is 'latent', but K and V must each have their own memory")
        if self.prefix or self.tree or self.scaled:
            raise ValueError("prefix, tree and scaled are for the paged suite")
        if any(kv_len < q_len for _, q_len, kv_len in self.requests):
            raise ValueError("in requests, each kv_len must count its q_len new tokens")

    def traffic(self) -> float:
        return super().traffic() + self._new_bytes()

    def footprint(self) -> float:
        return super().footprint() + self._new_bytes()

    def _new_bytes(self) -> float:
        """Of k and v, and of the angles. Their slots in the cache are counted already."""
        tokens = sum(count * q_len for count, q_len, _ in self.requests)
        columns = (self.kv_heads or self.heads) * self.width
        return tokens * (columns * self.dtype.itemsize + self.dim * 4)


@dataclass(frozen=True)
class _WritingCase(Case):
    problem: AppendProblem  # The first call's.
    turned: AppendProblem  # The same for the peer, which turns its q and k in place.

    def fault(self, contender: Contender, out: Any) -> str | None:
        self.turned.q.copy_(self.problem.q)
        self.turned.k.copy_(self.problem.k)
        self.problem.poison_new_slots()
        self.expectation()
        return super().fault(contender, contender.calls[0]())


def _separately(problem: AppendProblem, slots: Tensor, options: dict[str, Any]) -> Any:
    q, k, given = problem.q, problem.k, problem.options
    if "q_norm" in given:
        q, k = tilewright.rms_norm(q, given["q_norm"]), tilewright.rms_norm(k, given["k_norm"])
    if "cos_sin" in given:
        tilewright.rope(q, k, given["positions"], given["cos_sin"])
    tilewright.write_kv_cache(k, problem.v, *problem.caches, slots)
    return tilewright.paged_attention(q, *problem.caches, *problem.indices, **options)


def _prepare(shape: AppendShape, lineup: Lineup, sets: int) -> Case:
    q_lens, kv_lens = shape.lengths()
    options = shape.options(lineup.device)
    problems = [
        append_problem(
            q_lens,
            kv_lens,
            shape.spec(lineup.device, seed),
            norms="qk" * shape.norms,
            page_size=shape.page,
            pool=shape.pool,
            cache_dtype=shape.cache_dtype,
            **options,
        )
        for seed in range(sets)
    ]
    contenders, first = lineup.ours(problems), problems[0]
    copies = [replace(each, q=each.q.clone(), k=each.k.clone()) for each in problems]
    if lineup.peers:
        calls = []
        for each in copies:
            _, _, (pages, rows) = each.new_tokens()
            calls.append(partial(_separately, each, pages * shape.page + rows, options))
        contenders.append(Contender("separate", calls))
    expectation = cache(lambda: AppendExpectation(first, Sample.spread(first.paged)))
    return _WritingCase(contenders, expectation, first, copies[0])


SUITE = Suite(
    name="append_attention",
    shape_type=AppendShape,
    prepare=_prepare,
    peers=lambda _: ["separate"],
    probes={
        "cpu": AppendShape(name="probe", heads=1, dim=8, requests=((1, 1, 1),)),
        "cuda": AppendShape(name="probe", heads=32, kv_heads=8, dim=128, requests=((1, 1, 64),)),
    },
)
