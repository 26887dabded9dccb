"""Turns a mask into the lists of keys that the sparse calls take, without building it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewright as tw
from tilewright.integrations._arguments import autocast
from tilewright.integrations._spans import Spans
from tilewright.integrations.transformers._mask import LazyMask, visible
from tilewright.integrations.transformers._pattern import Pattern

WIDEST_KEY, WIDEST_VALUE, MOST_IN_AN_INDEXER = 576, 512, 128


def causal_pattern(mask: Any, x: Tensor) -> Pattern | None:
    """Of the mask for x [B,S,hidden], if it is ours and known. Its own `mask` is [B,1,1,keys]."""
    if isinstance(mask, LazyMask):
        pattern = mask.recipe.pattern
        fits = pattern is not None and pattern.causal and mask.recipe.sizes[:2] == x.shape[:2]
        return pattern if fits else None
    if getattr(mask, "only_hides", False) and mask.shape[:3] == (len(x), 1, x.shape[1]):
        return Pattern(mask.shape[3], causal=True, mask=visible(mask))
    return None


def _own_keys(pattern: Pattern, x: Tensor) -> Tensor:
    """[B,S]: each query's place among its row's keys."""
    places = torch.arange(pattern.keys - x.shape[1], pattern.keys, device=x.device)
    return places.expand(x.shape[:2])


def _spans_of_queries(spans: Spans, queries: int) -> tuple[Spans, Tensor, Tensor]:
    """Each query's span, and whether it is inside. Padding has the next, or an empty last one."""
    ends = (0, queries, queries, 0, 0)
    spans = Spans(*(pad(field, (0, 1), value=end) for field, end in zip(spans, ends, strict=True)))
    every_query = torch.arange(queries, device=spans.q_end.device)
    span = torch.searchsorted(spans.q_end, every_query, right=True)
    return spans, span, every_query >= spans.q_begin[span]


def window_of(pattern: Pattern, x: Tensor) -> Tensor:
    """[B,S,width]: the places in its row of the keys that each query sees, or negative for none."""
    width = pattern.keys if pattern.window[0] < 0 else min(pattern.window[0] + 1, pattern.keys)
    keys = _own_keys(pattern, x)[..., None] - torch.arange(width, device=x.device)
    if pattern.mask is not None:
        kept = pattern.mask[:, 0, 0].gather(1, keys.clamp(min=0).flatten(1))
        return keys.where(kept.view_as(keys), -1)
    if pattern.spans is not None:
        spans, span, inside = _spans_of_queries(pattern.spans, len(x) * x.shape[1])
        firsts = spans.k_begin[span].where(inside, pattern.keys)
        return keys.where(keys >= firsts.view(len(x), -1, 1), -1)
    return keys


def as_slots(places: Tensor, keys: Tensor) -> Tensor:
    """From places [B,S,k] in the rows of keys [B,Sk,D], to [B*S,k] with a page for each row."""
    if len(keys) > 1:
        firsts = torch.arange(len(keys), device=keys.device) * keys.shape[1]
        places = (places + firsts[:, None, None]).where(places >= 0, -1)
    return places.flatten(0, 1)


class IndexQueries(NamedTuple):
    """An indexer's q [B,S,Hi,D] and weights [B,S,Hi], and how many keys it picks."""

    q: Tensor
    weights: Tensor
    top_k: int

    def _pick(self, pages: Tensor, starts: Tensor, seen: Tensor, table: Tensor) -> Tensor:
        q, pages = autocast(self.q, pages)
        top_k = self.top_k
        if not torch.compiler.is_compiling():  # A graph would be compiled for each length.
            top_k = max(min(top_k, table.shape[1] * pages.shape[1]), 1)
        weights = self.weights.flatten(0, 1)
        tensors = (q.flatten(0, 1), pages.to(q.dtype), weights, starts, seen.flatten(), table)
        return tw.index_top_k(*tensors, top_k)

    def pick_in_rows(self, keys: Tensor, seen: Tensor) -> Tensor:
        """Places [B,S,k] among the first `seen` [B,S] of keys [B,Sk,D], then -1."""
        batch, queries = self.q.shape[:2]
        rows = torch.arange(batch + 1, device=keys.device)
        places = self._pick(keys[:, :, None], rows * queries, seen, rows[:-1, None])
        return places.view(batch, queries, places.shape[1])

    def pick_under(self, pattern: Pattern, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Slots [B*S,k] of the keys [B,Sk,D] that a pattern shows, and how many each query sees.

        Pages hold one key, so a request's table can list just the keys of a text.
        """
        batch, queries = self.q.shape[:2]
        seen = _own_keys(pattern, self.q) + 1
        places = torch.arange(pattern.keys, device=keys.device)
        if pattern.spans is not None:
            spans, request, inside = _spans_of_queries(pattern.spans, batch * queries)
            starts, firsts = pad(spans.q_end, (1, 0)), spans.request * keys.shape[1] + spans.k_begin
            seen = (seen.flatten() - spans.k_begin[request]).where(inside, 0)
        else:
            rows = torch.arange(batch + 1, device=keys.device)
            starts, firsts = rows * queries, rows[:-1] * keys.shape[1]
            request = torch.arange(batch * queries, device=keys.device) // queries
            if pattern.mask is not None:
                kept = pattern.mask[:, 0, 0].to(torch.uint8)
                places = kept.argsort(dim=1, descending=True, stable=True)
                seen = kept.cumsum(1)[:, -queries:]
        table = firsts[:, None] + places
        picks = self._pick(keys.flatten(0, 1)[:, None, None], starts, seen, table)
        return table[request[:, None], picks].where(picks >= 0, -1), seen.flatten()
