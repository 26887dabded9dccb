"""How a step's tokens are stored in a layer's keys and values, and attend to them.

Keys and values are [B,Hkv,rows,D], as transformers has them. The index tensors are worked out once
for all the layers that are alike, on the device and without waiting for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations.transformers._accelerate._layer import Heads
from tilewright.integrations.transformers._accelerate._rope import Rope
from tilewright.integrations.transformers._accelerate._stock import is_capturing


class Batch:
    """The index tensors that depend only on the shape of a step."""

    def __init__(self, size: int, queries: int, device: torch.device) -> None:
        self.size, self.queries, self.device = size, queries, device
        counting = torch.arange(size * queries + 1, dtype=torch.int32, device=device)
        self.tokens, self.requests = counting[:-1], counting[:size, None]
        self.cu_seqlens = counting[::queries].contiguous()
        self._columns: dict[int, Tensor] = {}

    def paged(self, end: Tensor, window: int | None, laps: int = 1) -> "Paged":
        """Every request has `end` keys, in a page of its own that they go round `laps` times."""
        table = self.requests.expand(-1, laps)
        return Paged(self.cu_seqlens, end.expand(self.size), table, window)

    def range(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.device)

    def columns(self, count: int) -> Tensor:
        """[B,count], with each row counting from 0."""
        if count in self._columns:
            return self._columns[count]
        made = self.range(count).repeat(self.size, 1)
        return made if is_capturing(self.device) else self._columns.setdefault(count, made)


class Paged(NamedTuple):
    """One call. A page is a request's rows, or with `by_key` one row."""

    cu_seqlens: Tensor
    kv_lens: Tensor
    table: Tensor
    window: int | None
    by_key: bool = False

    def __call__(
        self, keys: Tensor, values: Tensor, rope: Rope, heads: Heads, *qkv: Tensor
    ) -> Tensor:
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        if self.by_key:
            keys, values = (x.view(-1, 1, heads.keys, heads.dim) for x in (keys, values))
        q, k, v = qkv
        q_norm, k_norm = heads.q_norm, heads.k_norm
        out: Tensor = tw.append_attention(
            q,
            k,
            v,
            keys,
            values,
            self.cu_seqlens,
            self.kv_lens,
            self.table,
            positions=rope.rows,
            cos_sin=rope.cos_sin,
            q_norm=None if q_norm is None else q_norm.weight,
            k_norm=None if k_norm is None else k_norm.weight,
            norm_eps=1e-6 if q_norm is None else q_norm.eps,
            norm_offset=0.0 if q_norm is None else q_norm.offset,
            scale=heads.scale,
            window=_band(self.window),
            softcap=heads.softcap,
            sinks=heads.sinks,
        )
        return out


class Masked(NamedTuple):
    """Several calls, with causal attention under a mask over the first rows."""

    rows: Tensor  # [S]. Where the new keys go.
    mask: Tensor  # [B,1,1 or S,keys]
    window: int | None
    fits: Tensor | None = None  # If False, the step gives NaN.

    def __call__(
        self, keys: Tensor, values: Tensor, rope: Rope, heads: Heads, *qkv: Tensor
    ) -> Tensor:
        if self.fits is not None:
            rope = Rope(rope.rows.where(self.fits, -1), rope.cos_sin)
        q, k, v = turned(rope, heads, len(keys), *qkv)
        seen = self.mask.shape[-1]
        out: Tensor = tw.attention(
            q,
            keys.index_copy_(2, self.rows, k)[:, :, :seen],
            values.index_copy_(2, self.rows, v)[:, :, :seen],
            causal=True,
            mask=self.mask,
            scale=heads.scale,
            window=_band(self.window),
            softcap=heads.softcap,
            sinks=heads.sinks,
        )
        return out.transpose(1, 2).flatten(0, 1)


Access = Paged | Masked


def _band(window: int | None) -> tuple[int, int] | None:
    return None if window is None else (window - 1, -1)


def turned(rope: Rope, heads: Heads, batch: int, *qkv: Tensor) -> list[Tensor]:
    """q, k and v as [B,heads,S,D], after the heads' norms and rope."""
    q, k, v = qkv
    if heads.q_norm is not None and heads.k_norm is not None:
        q, k = heads.q_norm(q), heads.k_norm(k)
    tw.rope(q, k, rope.rows, rope.cos_sin)
    return [x.view(batch, -1, *x.shape[1:]).transpose(1, 2) for x in (q, k, v)]


def new_rows(like: Tensor, batch: int, heads: Heads, rows: int) -> Tensor:
    """Unset keys or values that lie as [B,rows,Hkv,D], so that a row can be a page."""
    return like.new_empty(batch, rows, heads.keys, heads.dim).transpose(1, 2)


def rows_are_pages(x: Tensor) -> bool:
    return len(x) == 1 or x.stride(0) == x.shape[2] * x.stride(2)


def after_known(batch: Batch, held: int, window: int | None, padding: Tensor | None) -> Access:
    """For `held` keys, a number that the host knows. `padding` has a column for each row."""
    end = held + batch.queries
    if padding is None:
        return batch.paged(batch.tokens.new_full((), end), window)
    return Masked(batch.range(end)[held:], padding[:, None, None, :end].bool(), window)


def after_counted(batch: Batch, held: Tensor, window: int | None, padding: Tensor) -> Masked:
    """For a number of keys that only the device knows. `padding` covers them and the new ones."""
    length = padding.shape[1]
    own, keys = held + batch.range(batch.queries)[:, None], batch.range(length)
    seen = keys <= own if window is None else (keys <= own) & (keys > own - window)
    mask = seen.logical_and(padding[:, None, None])
    return Masked(own[:, 0].clamp(max=length - 1), mask, None, held <= length - batch.queries)


def visible_keys(
    batch: Batch, held: Tensor, window: int | None, padding: Tensor, rows: int
) -> Paged:
    """For one token a request: its pages are the keys that it sees, and then its own row.

    Key j is in row j % `rows`. `padding` has a column for each key, and a token past it gives NaN.
    """
    columns, first = batch.columns(min(rows, window or rows)), None
    if window is not None and window < padding.shape[1]:
        first = (held - (window - 1)).clamp_(0, padding.shape[1] - window)
        held, padding = held - first, padding.gather(1, columns + first)
    # The last column can only be a token's own, so here it stands for "no more keys".
    earlier = padding[:, :-1]
    ranks = torch.ne(earlier, 0, out=held.new_empty(earlier.shape)).cumsum_(1)
    found = torch.searchsorted(ranks, columns, right=True)  # The n-th is the first of rank n + 1.
    # For a token past the mask, this is more than the table holds.
    kv_lens = torch.searchsorted(found, held.expand(batch.size, 1).contiguous()).add_(1)
    found = found.minimum(held)
    if first is not None:
        found.add_(first).remainder_(rows)
    if batch.size > 1:
        found.add_(batch.requests, alpha=rows)
    return Paged(batch.cu_seqlens, kv_lens[:, 0], found, None, True)
