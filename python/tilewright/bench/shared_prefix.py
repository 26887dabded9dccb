"""Paged requests that share their first pages, and cascade attention as a peer for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import tilewright
from tilewright.bench.suite import Contender
from tilewright.testing import Problem, Spec, paged_problem


def problem(
    prefix: int, q_lens: Sequence[int], kv_lens: Sequence[int], spec: Spec, **options: Any
) -> Problem:
    """As `paged_problem`. The prefix fills whole pages, and each of `kv_lens` counts it."""
    # The prefix is drawn as a request of its own, with no queries.
    apart = paged_problem([0, *q_lens], [prefix, *(n - prefix for n in kv_lens)], spec, **options)
    starts, lengths, table = apart.indices
    page = apart.k.shape[1]
    shared = table[0, : prefix // page].expand(len(q_lens), -1)
    own = table[1:, : -(-(max(kv_lens) - prefix) // page)]
    indices = starts[1:].clone(), lengths[1:] + prefix, torch.cat([shared, own], dim=1)
    return replace(apart, indices=indices)


def cascade(prefix: int, problems: Sequence[Problem]) -> Contender:
    """One call of all the queries over the prefix, one over their own keys, and a merge."""
    if "alibi_slopes" in problems[0].options:
        return Contender("cascade", [], refusal="the call over the prefix loses ALiBi's positions")
    return Contender("cascade", [partial(_merged, *_parts(prefix, each)) for each in problems])


def _parts(prefix: int, whole: Problem) -> tuple[Problem, Problem]:
    starts, lengths, table = whole.indices
    pages = prefix // whole.k.shape[1]
    as_one = starts[[0, -1]], lengths.new_tensor([prefix]), table[:1, :pages].contiguous()
    options = {k: v for k, v in whole.options.items() if k not in ("sinks", "tree_mask")}
    return (
        replace(whole, indices=as_one, options=options | {"causal": False}),
        replace(whole, indices=(starts, lengths - prefix, table[:, pages:].contiguous())),
    )


def _merged(shared: Problem, own: Problem) -> Any:
    return tilewright.merge_attention(*shared.run(return_lse=True), *own.run(return_lse=True))[0]
