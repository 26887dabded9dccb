"""Attention written out in plain torch operators, to judge kernels by.

It shares no code with them. Requests are cut into pieces, and pieces of like size are padded into
one batch, so neither one long request nor thousands of short ones needs much memory or time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.testing.memory import bits
from tilewright.testing.problem import Problem, Request

# Roughly the most elements in one temporary tensor.
_BUDGET = {"cpu": 1 << 21, "cuda": 1 << 25}


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The part of a problem to work out. `None` stands for all."""

    requests: Sequence[int] | None = None
    kv_heads: Sequence[int] | None = None  # Each brings all the query heads that read it.
    rows: Sequence[int] | None = None  # In each request; negative ones count from its end.

    @staticmethod
    def spread(problem: Problem, requests: int = 4, kv_heads: int = 2, rows: int = 256) -> Sample:
        """About this many of each, evenly spaced, and a request of every length."""
        lengths = [(request.q_len, request.kv_len) for request in problem.requests()]
        one_of_each = {length: index for index, length in enumerate(lengths)}.values()
        longest = max((q_len for q_len, _ in lengths), default=0)
        return Sample(
            requests=sorted({*_spaced(len(lengths), requests), *one_of_each}),
            kv_heads=_spaced(problem.kv_heads, kv_heads),
            rows=[*_spaced(longest, rows), -1],
        )


def _spaced(size: int, count: int) -> list[int]:
    count = min(size, count)
    return [index * (size - 1) // max(count - 1, 1) for index in range(count)]


class Rows(NamedTuple):
    """Results by row and query head."""

    exact: torch.Tensor  # [rows, heads, Dv], in fp64.
    plain: torch.Tensor  # The same, with every step rounded to the problem's type.
    lse: torch.Tensor
    weight_norm: torch.Tensor  # The L2 norm of the probabilities.
    value_peak: torch.Tensor  # The largest magnitude in V.
    product_bound: torch.Tensor  # No partial sum of a logit is larger than this.
    logit_peak: torch.Tensor  # The largest magnitude of a logit, before ALiBi and the mask.


class Answer(NamedTuple):
    """The results for a sample, and where in the output they belong."""

    rows: Rows
    request: torch.Tensor  # Of each row.
    query: torch.Tensor  # Each row's index in its request.
    row: torch.Tensor  # Each row's index in q.
    heads: torch.Tensor


class _Piece(NamedTuple):
    number: int
    request: Request
    queries: Sequence[int]


def by_head(tensor: torch.Tensor, problem: Problem) -> torch.Tensor:
    """A view of q, k, v or the output as [request or page, head, row, column]."""
    if problem.kind == "dense":
        return tensor
    return tensor.transpose(0, 1)[None] if tensor.dim() == 3 else tensor.transpose(1, 2)


def head_scales(problem: Problem, name: str) -> torch.Tensor:
    """One of the four quantisation scales, as [request, KV head]."""
    scale = problem.options.get(name)
    if not isinstance(scale, torch.Tensor):
        scale = torch.full((), 1.0 if scale is None else scale, device=problem.q.device)
    return scale.double().expand(problem.batch, problem.kv_heads)


@torch.no_grad()
def solve(problem: Problem, sample: Sample) -> Answer:
    """Works out the sample, which must hold at least one row."""
    device, group = problem.q.device, problem.heads // problem.kv_heads
    chosen = range(problem.kv_heads) if sample.kv_heads is None else sample.kv_heads
    kv_heads = torch.tensor(chosen, device=device)
    results, places = [], []
    for pieces, heads_at_once in _batches(problem, sample, len(chosen)):
        batch = _Batch(problem, pieces)
        parts = [batch.attend(heads) for heads in kv_heads.split(heads_at_once)]
        results.append([torch.cat(field, dim=1) for field in zip(*parts, strict=True)])
        places.append(batch.places())
    request, query, row = torch.cat(places, dim=1)
    rows = Rows(*(torch.cat(field) for field in zip(*results, strict=True)))
    return Answer(rows, request, query, row, _query_heads(kv_heads, group))


def _query_heads(kv_heads: torch.Tensor, group: int) -> torch.Tensor:
    return (kv_heads[:, None] * group + torch.arange(group, device=kv_heads.device)).flatten()


def _batches(problem: Problem, sample: Sample, kv_heads: int) -> Iterator[tuple[list[_Piece], int]]:
    """Groups of pieces, each with the number of KV heads to take at a time."""
    budget, group = _BUDGET[problem.q.device.type], problem.heads // problem.kv_heads
    width = problem.q.shape[-1] + problem.v.shape[-1]
    requests, pieces = problem.requests(), []
    for number in range(len(requests)) if sample.requests is None else sample.requests:
        request = requests[number]
        queries: Sequence[int] = range(request.q_len)
        if sample.rows is not None:
            size = request.q_len
            queries = sorted({row % size for row in sample.rows if -size <= row < size})
        step = max(budget // (group * (request.kv_len + width)), 1)
        pieces += [
            _Piece(number, request, queries[start : start + step])
            for start in range(0, len(queries), step)
        ]
    pieces.sort(key=lambda piece: (len(piece.queries), piece.request.kv_len))

    batch: list[_Piece] = []
    keys = cost = 0
    for piece in pieces:
        rows, longer = group * len(piece.queries), max(keys, piece.request.kv_len)
        if (
            batch
            and (len(batch) + 1) * kv_heads * (rows * (longer + width) + longer * width) > budget
        ):
            yield batch, max(budget // cost, 1)
            batch, longer = [], piece.request.kv_len
        batch.append(piece)
        keys = longer
        cost = len(batch) * (rows * (keys + width) + keys * width)
    if batch:
        yield batch, max(budget // cost, 1)


class _Batch:
    """Pieces padded to one size. Index tensors broadcast against [piece, head, row, key]."""

    def __init__(self, problem: Problem, pieces: list[_Piece]) -> None:
        self.problem = problem
        device = problem.q.device
        rows = max(len(piece.queries) for piece in pieces)
        table = torch.tensor(
            [
                [number, *request, *queries, *[queries[-1]] * (rows - len(queries))]
                for number, request, queries in pieces
            ],
            device=device,
        )
        self.request, q_start, q_len, self.kv_start, kv_len = table.T[:5, :, None, None]
        self.query = table[:, None, 5:]
        self.row = q_start + self.query
        self.real = torch.tensor(
            [i * rows + j for i, piece in enumerate(pieces) for j in range(len(piece.queries))],
            device=device,
        )
        self.key = torch.arange(max(piece.request.kv_len for piece in pieces), device=device)
        self.distance = (kv_len - q_len + self.query)[..., None] - self.key
        self.hidden = (self.key >= kv_len[..., None]).expand_as(self.distance)
        left, right = problem.band
        if left >= 0:
            self.hidden = self.hidden | (self.distance > left)
        if right >= 0:
            self.hidden = self.hidden | (self.distance < -right)

    def places(self) -> torch.Tensor:
        indices = torch.broadcast_tensors(self.request, self.query, self.row)
        return torch.stack(indices).flatten(1)[:, self.real]

    def attend(self, kv_heads: torch.Tensor) -> Rows:
        problem, options = self.problem, self.problem.options
        heads = _query_heads(kv_heads, problem.heads // problem.kv_heads)
        q, k, v = self._operands(kv_heads, heads)
        shape = (len(q), len(heads), self.query.shape[-1], len(self.key))
        hidden, biases = self._biases(heads)
        scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        sinks = q.new_full((len(heads),), -math.inf)
        if options.get("sinks") is not None:
            sinks = options["sinks"][heads].double()
        sinks = sinks[:, None, None].expand(*shape[:3], 1)

        def forward(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
            # Where a step overflows, it saturates, so that the plain result is always a number.
            def rounded(values: torch.Tensor) -> torch.Tensor:
                limit = min(torch.finfo(dtype).max, torch.finfo(values.dtype).max)
                return values if dtype == torch.float64 else values.clamp(-limit, limit).to(dtype)

            # torch sums 16-bit products in fp32 too, but very slowly on most CPUs.
            wide = torch.promote_types(dtype, torch.float32)
            products = rounded(rounded(q).to(wide) @ rounded(k).to(wide).mT).view(shape)
            capped = logits = rounded(products * scale)
            if cap := options.get("softcap"):
                capped = logits = cap * torch.tanh(logits / cap)
            for bias in biases:
                logits = rounded(logits + rounded(bias))
            logits = torch.cat([logits.masked_fill(hidden, -math.inf), rounded(sinks)], dim=-1)
            weights = logits.softmax(-1)[..., :-1].masked_fill(hidden, 0)
            out = weights.to(wide).view(*q.shape[:3], shape[3]) @ rounded(v).to(wide)
            return rounded(out).view(*shape[:3], -1), capped, logits, weights

        plain = forward(problem.compute_dtype)[0]
        exact, capped, logits, weights = forward(torch.float64)
        products = q.norm(dim=-1) * _peak(k.norm(dim=-1))[..., None] * abs(scale)
        values = _peak(v.flatten(2))[..., None].expand_as(products)
        fields = (
            exact,
            plain,
            logits.logsumexp(-1),
            weights.norm(dim=-1),
            values.reshape(shape[:3]),
            products.view(shape[:3]),
            _peak(capped),
        )
        return Rows(*(field.transpose(1, 2).flatten(0, 1)[self.real] for field in fields))

    def _operands(self, kv_heads: torch.Tensor, heads: torch.Tensor) -> list[torch.Tensor]:
        """True values as [piece, KV head, row, column]; the rows of q span a group of heads."""
        problem = self.problem
        batch = self.request if problem.kind == "dense" else torch.zeros_like(self.request)
        unused = self.hidden.all(dim=2)
        kv_batch, kv_row = batch, (self.kv_start + self.key).masked_fill(unused, 0)
        if problem.kind == "paged":
            page_size = problem.k.shape[1]
            page = problem.indices[2][self.request, kv_row // page_size].long()
            kv_batch, kv_row = page.masked_fill(unused, 0), kv_row % page_size

        def read(name: str, *index: torch.Tensor) -> torch.Tensor:
            tensor = by_head(getattr(problem, name).detach(), problem)
            stored = bits(tensor)[index].view(tensor.dtype).double().contiguous()
            if name == "q":
                stored = stored.view(len(stored), len(kv_heads), -1, stored.shape[-1])
            scales = head_scales(problem, f"{name}_scale")[self.request, kv_heads[:, None]]
            return stored * scales[..., None]

        return [
            read("q", batch, heads[:, None], self.row),
            *(
                read(name, kv_batch, kv_heads[:, None], kv_row).masked_fill(unused[..., None], 0)
                for name in "kv"
            ),
        ]

    def _biases(self, heads: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Which logits are left out, and what is added to the others."""
        problem, hidden, biases = self.problem, self.hidden, []
        if (slopes := problem.options.get("alibi_slopes")) is not None:
            slopes = slopes.expand(problem.batch, problem.heads)[self.request, heads[:, None]]
            biases.append(-slopes.double()[..., None] * self.distance.abs())
        if (mask := self._mask(heads)) is not None:
            if mask.dtype == torch.bool:
                hidden = hidden | ~mask
            else:
                hidden = hidden | mask.isneginf()
                biases.append(mask.double())
        return hidden, biases

    def _mask(self, heads: torch.Tensor) -> torch.Tensor | None:
        """The dense or the tree mask, with a column for every key."""
        problem = self.problem
        tree: torch.Tensor | None = problem.options.get("tree_mask")
        if tree is not None:
            column = self.query[..., None] - self.distance
            own = tree[self.row[..., None], column.clamp(0, tree.shape[1] - 1)]
            return own.masked_fill(column < 0, tree.dtype == torch.bool)
        mask: torch.Tensor | None = problem.options.get("mask")
        if mask is None:
            return None
        whole = mask.expand(*problem.q.shape[:3], problem.k.shape[2])
        return whole[self.request, heads[:, None], self.query]


def _peak(values: torch.Tensor) -> torch.Tensor:
    """The largest magnitude along the last dimension, or 0 if that is empty."""
    return values.abs().amax(-1) if values.shape[-1] else values.new_zeros(values.shape[:-1])
