"""Seeded random problems. All memory that a call may not use holds poison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from tilewright.testing.memory import bits, poisoned
from tilewright.testing.problem import Problem

# How K and V share a pool: apart, in either order of tokens and heads; a K page, then a V page;
# each K row followed by its V row; or V as the first columns of K, as in latent attention.
POOLS = ("token_major", "head_major", "interleaved_pages", "interleaved_rows", "latent")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What the three kinds of problem have in common."""

    heads: int = 4
    kv_heads: int | None = None  # By default, as many as `heads`.
    dim: int = 128
    value_dim: int | None = None  # By default, `dim`.
    dtype: torch.dtype = torch.bfloat16
    device: torch.device | str = "cpu"
    layouts: tuple[str, str, str] = ("contiguous",) * 3  # Of q, k and v; see `memory`.
    index_dtype: torch.dtype = torch.int32
    deviation: float = 1.0  # Of the stored values, which are normal.
    seed: int = 0


class _Source:
    """Draws the tensors of one problem from one random stream."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.kv_heads = spec.kv_heads or spec.heads
        self.value_dim = spec.value_dim or spec.dim
        self.generator = torch.Generator(spec.device).manual_seed(spec.seed)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        drawn = dtype if dtype.itemsize > 1 else torch.bfloat16
        values = torch.empty(shape, dtype=drawn, device=self.spec.device)
        return values.normal_(0, self.spec.deviation, generator=self.generator).to(dtype)

    def operand(self, shape: Sequence[int], layout: str, rows: int | None = None) -> torch.Tensor:
        """Random in its first `rows` entries, and poison after them."""
        tensor = poisoned(shape, self.spec.dtype, self.spec.device, layout)
        used = tensor[:rows]
        bits(used).copy_(bits(self.normal(used.shape, tensor.dtype)))
        return tensor

    def index(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=self.spec.index_dtype, device=self.spec.device)

    def packed_queries(self, q_lens: Sequence[int], padding: int) -> torch.Tensor:
        shape = (sum(q_lens) + padding, self.spec.heads, self.spec.dim)
        return self.operand(shape, self.spec.layouts[0], sum(q_lens))

    def pool(
        self, pool: str, pages: int, page_size: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dim, value_dim, layouts = self.spec.dim, self.value_dim, self.spec.layouts

        def cache(count: int, width: int, layout: str) -> torch.Tensor:
            shape = (count, page_size, self.kv_heads, width)
            return poisoned(shape, dtype, self.spec.device, layout)

        match pool:
            case "token_major":
                return cache(pages, dim, layouts[1]), cache(pages, value_dim, layouts[2])
            case "head_major":
                return cache(pages, dim, "transposed"), cache(pages, value_dim, "transposed")
            case "interleaved_pages":
                both = cache(2 * pages, max(dim, value_dim), layouts[1])
                return both[0::2, ..., :dim], both[1::2, ..., :value_dim]
            case "interleaved_rows":
                both = cache(pages, dim + value_dim, layouts[1])
                return both[..., :dim], both[..., dim:]
            case "latent":
                keys = cache(pages, dim, layouts[1])
                return keys, keys[..., :value_dim]
        raise ValueError(f"pool is {pool!r}, not one of {POOLS}")


def dense_problem(batch: int, q_len: int, kv_len: int, spec: Spec, **options: Any) -> Problem:
    """A call to `attention` with these options."""
    source = _Source(spec)
    q = source.operand((batch, spec.heads, q_len, spec.dim), spec.layouts[0])
    k = source.operand((batch, source.kv_heads, kv_len, spec.dim), spec.layouts[1])
    v = source.operand((batch, source.kv_heads, kv_len, source.value_dim), spec.layouts[2])
    return Problem(q, k, v, (), options)


def packed_problem(
    q_lens: Sequence[int], kv_lens: Sequence[int], spec: Spec, *, padding: int = 0, **options: Any
) -> Problem:
    """A call to `varlen_attention`, with `padding` rows after the last request's."""
    source = _Source(spec)
    q = source.packed_queries(q_lens, padding)
    keys = sum(kv_lens)
    k = source.operand((keys + padding, source.kv_heads, spec.dim), spec.layouts[1], keys)
    v = source.operand((keys + padding, source.kv_heads, source.value_dim), spec.layouts[2], keys)
    starts = tuple(source.index([0, *accumulate(lengths)]) for lengths in (q_lens, kv_lens))
    return Problem(q, k, v, starts, options)


def paged_problem(
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    spec: Spec,
    *,
    page_size: int = 16,
    pages: int | None = None,
    pool: str = "token_major",
    cache_dtype: torch.dtype | None = None,
    padding: int = 0,
    **options: Any,
) -> Problem:
    """A call to `paged_attention`, over pages drawn without repeats from a pool of `pages`.

    Slots that no query sees hold poison, and the table has -1 for pages made of such slots.
    """
    source = _Source(spec)
    counts = [-(-length // page_size) for length in kv_lens]
    pages = sum(counts) + 2 if pages is None else pages
    if pages < sum(counts):
        raise ValueError(f"pages is {pages}, but these lengths need {sum(counts)}")
    q = source.packed_queries(q_lens, padding)
    k, v = source.pool(pool, pages, page_size, cache_dtype or spec.dtype)

    left, _ = options.get("window") or (-1, -1)
    drawn = torch.randperm(pages, generator=torch.Generator().manual_seed(spec.seed))
    table = torch.full((len(counts), max([1, *counts])), -1)
    slots = [torch.empty(0, dtype=torch.int64)]
    for request, own in enumerate(drawn[: sum(counts)].split(counts) if counts else ()):
        first = max(kv_lens[request] - q_lens[request] - left, 0) if left >= 0 else 0
        table[request, first // page_size : len(own)] = own[first // page_size :]
        slots.append(
            (own[:, None] * page_size + torch.arange(page_size)).flatten()[first : kv_lens[request]]
        )
    used = torch.cat(slots).to(spec.device)
    for cache in (k,) if pool == "latent" else (k, v):
        values = source.normal((len(used), *cache.shape[2:]), cache.dtype)
        bits(cache)[used // page_size, used % page_size] = bits(values)

    starts = source.index([0, *accumulate(q_lens)])
    return Problem(q, k, v, (starts, source.index(kv_lens), table.to(starts)), options)
