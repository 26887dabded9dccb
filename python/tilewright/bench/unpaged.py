"""Peers for paged attention. torch has no kernel that reads pages, so they get a copy without."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby

import torch
from torch import Tensor

from tilewright.bench.attention_common import AttentionShape
from tilewright.bench.attention_peers import by_flash_attention_2, by_sdpa
from tilewright.bench.suite import Call, Contender
from tilewright.testing import Problem
from tilewright.testing.problem import Request

PEERS = {"cuda": ("cudnn-unpaged", "fa2-unpaged"), "cpu": ("torch-unpaged",)}


def contenders(name: str, shape: AttentionShape, problems: Sequence[Problem]) -> list[Contender]:
    """The problems must all have the same lengths."""
    first = problems[0]
    if refusal := shape.peers_refusal():
        return [Contender(name, [], refusal=refusal)]
    if first.k.dtype != first.q.dtype or first.q.dtype.itemsize == 1:
        return [Contender(name, [], refusal="torch has no fp8 attention")]
    if first.k.shape[-1] > 256:
        return [Contender(name, [], refusal="torch's kernels take head dims up to 256")]
    requests = first.requests()
    if name == "fa2-unpaged":
        return _ragged(name, shape, problems, requests)
    return [_uniform(name, shape, problems, requests)]


def _packed(problem: Problem) -> list[Tensor]:
    """K and V as [tokens, heads, dim], request after request."""
    _, lengths, table = problem.indices
    page = problem.k.shape[1]
    used = torch.arange(table.shape[1] * page, device=table.device) < lengths[:, None]
    request, position = used.nonzero().T
    pages = table[request, position // page]
    # Keys left of every window hold poison.
    return [cache[pages, position % page].nan_to_num_() for cache in (problem.k, problem.v)]


def _uniform(
    name: str, shape: AttentionShape, problems: Sequence[Problem], requests: list[Request]
) -> Contender:
    """Through the dense call, on a cache of [request, head, token, dim]."""
    if len({(request.q_len, request.kv_len) for request in requests}) > 1:
        return Contender(name, [], refusal="it needs requests of one length")

    def by_request(tokens: Tensor) -> Tensor:
        return tokens.view(len(requests), -1, *tokens.shape[1:]).transpose(1, 2)

    def as_tokens(call: Callable[[], Tensor]) -> Tensor:
        return call().transpose(1, 2).flatten(0, 1)  # A view, as the output is laid out like q.

    inputs = [
        [by_request(p.q), *(by_request(x).contiguous() for x in _packed(p))] for p in problems
    ]
    dense = by_sdpa(name.removesuffix("-unpaged"), shape, inputs)
    calls = [partial(as_tokens, call) for call in dense.calls]
    return Contender(name, calls, context=dense.context, refusal=dense.refusal)


def _ragged(
    name: str, shape: AttentionShape, problems: Sequence[Problem], requests: list[Request]
) -> list[Contender]:
    """In one call, and with decode apart: only a call of lone queries shares out long keys."""
    if shape.softcap:
        return [Contender(name, [], refusal="torch has no softcap")]
    runs = [list(run) for _, run in groupby(requests, lambda request: request.q_len == 1)]
    inputs = [(problem.q, *_packed(problem)) for problem in problems]
    ways = [[requests], runs] if len(runs) == 2 else [[requests]]
    return [Contender(name, [_in_parts(shape, way, *qkv) for qkv in inputs]) for way in ways]


def _in_parts(
    shape: AttentionShape, parts: list[list[Request]], q: Tensor, k: Tensor, v: Tensor
) -> Call:
    calls = []
    for part in parts:
        lengths = [request.q_len for request in part], [request.kv_len for request in part]
        starts = [q.new_tensor([0, *accumulate(one)], dtype=torch.int32) for one in lengths]
        queries, keys = map(sum, lengths)
        tensors = (q[:queries], k[:keys], v[:keys], *starts)
        calls.append(partial(by_flash_attention_2, shape, *tensors, *map(max, lengths)))
        q, k, v = q[queries:], k[keys:], v[keys:]
    return calls[0] if len(calls) == 1 else lambda: torch.cat([call() for call in calls])
