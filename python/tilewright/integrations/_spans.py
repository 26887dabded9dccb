"""Attention between runs of queries and runs of keys that begin anywhere.

Padding, unused rows and chunks all come down to that. Each run becomes a request of its own, and
what lies between runs becomes requests with no keys or no queries, which cost next to nothing. So
no mask is built, keys are not copied, and all the arithmetic stays on the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewright as tw


class Spans(NamedTuple):
    """Runs in the order of their queries. Each one's last query lines up with its last key."""

    request: Tensor
    q_begin: Tensor  # Rows of the packed queries.
    q_end: Tensor
    k_begin: Tensor  # Positions among the request's own keys.
    k_end: Tensor

    def in_chunks(self, size: int, rows: int) -> "Spans":
        """Confines each query to its own chunk of `size` positions. A size of 0 confines none.

        How many chunks hold queries is known only on the device. So there are as many spans as
        `rows` queries could ever need, and the spare ones are empty.
        """
        if not size:
            return self
        if size < 0:
            raise ValueError(f"attention_chunk is {size}, but must be positive, or 0 for none")
        runs = len(self.request)
        queries, keys = self.q_end - self.q_begin, self.k_end - self.k_begin
        first_chunk = (keys - queries).clamp(min=0) // size
        counts = torch.minimum(-(-keys // size) - first_chunk, queries)
        ends = counts.cumsum(0)

        # A run of n queries touches at most (n + size - 2) // size + 1 chunks.
        most = min(rows, (rows + runs * (size - 2)) // size + runs)
        span = torch.arange(most, device=ends.device)
        run = torch.searchsorted(ends[:-1], span, right=True)
        chunk = span + (first_chunk + counts - ends)[run]
        request, q_begin, q_end, k_begin, k_end = (field[run] for field in self)
        k_edges = torch.minimum(k_begin + torch.stack((chunk, chunk + 1)) * size, k_end)
        q_edges = torch.maximum(q_end - (k_end - k_edges), q_begin)
        return Spans(request, q_edges[0], q_edges[1], k_edges[0], k_edges[1])

    def starts(self, first_keys: Tensor) -> tuple[Tensor, Tensor]:
        """cu_seqlens for queries and keys, given the row at which each span's request begins.

        A span is three requests: the queries before it, the keys before it, and itself.
        """
        k_begin, k_end = first_keys + self.k_begin, first_keys + self.k_end
        previous_k_end = pad(k_end, (1, 0))[:-1]
        return (
            _interleave(self.q_begin, self.q_begin, self.q_end),
            _interleave(previous_k_end, k_begin, k_end),
        )


def _interleave(*ends: Tensor) -> Tensor:
    return pad(torch.stack(ends, dim=1).flatten(), (1, 0))


def as_rows(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """K and V of [N,S,Hkv,D] as [rows,Hkv,D], and `step`: key s of item n is in row n * step + s.

    These are views for head-major memory too, where other heads' keys fill the rows between items.
    """
    items, length = k.shape[:2]
    # A compiler picks its own strides, and a single item or key leaves one of them meaningless.
    if items > 1 and length > 1 and not torch.compiler.is_compiling():
        step = k.stride(0) // max(k.stride(1), 1)
        if step >= length and all(x.stride(0) == step * x.stride(1) for x in (k, v)):
            rows = (items - 1) * step + length
            k, v = (x.as_strided((rows, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
            return k, v, step
    return k.flatten(0, 1), v.flatten(0, 1), length


def _by_span(options: dict[str, Any], request: Tensor, batch: int) -> dict[str, Any]:
    """Options of [B,heads] follow their requests."""

    def follow(name: str, value: Any) -> Any:
        if name == "out" or not isinstance(value, Tensor) or value.dim() != 2:
            return value
        if len(value) not in (1, batch):
            raise ValueError(f"{name} has {len(value)} rows, but there are {batch} requests")
        return value.expand(batch, -1)[request]

    return {name: follow(name, value) for name, value in options.items()}


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_k: Tensor, spans: Spans, options: dict[str, Any]
) -> Any:
    starts = spans.starts(cu_seqlens_k[spans.request])
    options = _by_span(options, spans.request.repeat_interleave(3), len(cu_seqlens_k) - 1)
    return tw.varlen_attention(q, k, v, *starts, **options)


def attend_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    spans: Spans,
    options: dict[str, Any],
    *,
    alignment: int,
    most_keys: int,
) -> Any:
    """`alignment` divides the page size and every span's first key, and is the new page size."""
    page_size = k_cache.shape[1]
    k, v, step = as_rows(k_cache, v_cache)
    # The new pages overlap, so that a page's number is simply the row at which it begins.
    k, v = (x.unfold(0, alignment, 1).movedim(-1, 1) for x in (k, v))

    # A span is two requests: the queries before it, and itself.
    request = spans.request.repeat_interleave(2)
    lengths = pad((spans.k_end - spans.k_begin)[:, None], (1, 0)).flatten()
    keys = spans.k_begin.repeat_interleave(2)[:, None]
    keys = keys + torch.arange(0, most_keys, alignment, device=q.device)
    # Keys past the table's end are also past their span's, and are never read.
    pages = table[request[:, None], (keys // page_size).clamp(max=table.shape[1] - 1)]
    # A wrong page becomes -1 or one too many, so that its row is wrong too and cannot overflow.
    rows = pages.long().clamp(-1, len(k_cache)) * step + keys % page_size
    starts = _interleave(spans.q_begin, spans.q_end)
    options = _by_span(options, request, len(table))
    return tw.paged_attention(q, k, v, starts, lengths, rows, **options)
