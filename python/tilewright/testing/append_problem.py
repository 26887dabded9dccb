"""The arguments of one call to `append_attention`, and seeded random ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.testing.builders import Spec, paged_problem
from tilewright.testing.invocation import Invocation
from tilewright.testing.memory import bits, guarded
from tilewright.testing.problem import Problem
from tilewright.testing.rope import rope_table


@dataclass(frozen=True)
class AppendProblem(Invocation):
    """`indices` are `cu_seqlens_q`, `kv_lens` and `block_table`."""

    q: Tensor
    k: Tensor
    v: Tensor
    caches: tuple[Tensor, Tensor]
    indices: tuple[Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> Callable[..., Any]:
        """The function that takes these arguments."""
        return tilewright.append_attention

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The positional ones."""
        return self.q, self.k, self.v, *self.caches, *self.indices

    @property
    def paged(self) -> Problem:
        """The attention that follows the append, but for q's norm and RoPE. It is not to be run."""
        return Problem(self.q, *self.caches, self.indices, self.options)

    def new_tokens(self) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """For each token that is not padding: its row, its request, and its page and row there."""
        starts, lengths, table = (index.long() for index in self.indices)
        requests = torch.repeat_interleave(starts.diff())
        rows = starts[0] + torch.arange(len(requests), device=starts.device)
        keys, page_size = lengths[requests] - (starts[requests + 1] - rows), self.caches[0].shape[1]
        return rows, requests, (table[requests, keys // page_size], keys % page_size)

    def poison_new_slots(self) -> None:
        """So that a token which is not stored shows, and so does a read that comes too early."""
        _, _, slots = self.new_tokens()
        for cache in self.caches:
            bits(cache)[slots] = -1


def append_problem(
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    spec: Spec,
    *,
    turned: int | None = None,
    table_dtype: torch.dtype = torch.float32,
    norms: str = "",
    norm_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> AppendProblem:
    """Under the contiguous layout, q, k and v are views of one projection. Padding is poison.

    Args:
        q_lens: Each request's new tokens.
        kv_lens: Its keys, with those counted.
        spec: Its first layout is that of q, k and v.
        turned: The dims that RoPE turns: by default all that have a partner, and with 0 none.
        table_dtype: That of `cos_sin`.
        norms: Which of "q" and "k" have one.
        norm_dtype: That of their weights: by default, q's.
        keywords: Those of `paged_problem`, and the call's options.
    """
    paged = paged_problem(q_lens, kv_lens, spec, **keywords)
    generator = torch.Generator(spec.device).manual_seed(spec.seed + 1)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=spec.device)

    parts = [paged.q]
    for cache in (paged.k, paged.v):
        parts.append((spec.deviation * normal(len(paged.q), *cache.shape[2:])).to(spec.dtype))
        parts[-1][sum(q_lens) :] = torch.nan
    if spec.layouts[0] == "contiguous":
        rows = [part.flatten(1) for part in parts]
        views = guarded(torch.cat(rows, dim=1)).split_with_sizes([x.shape[1] for x in rows], dim=1)
        q, k, v = (view.view(part.shape) for view, part in zip(views, parts, strict=True))
    else:
        q, k, v = (guarded(part, spec.layouts[0]) for part in parts)
    problem = AppendProblem(q, k, v, (paged.k, paged.v), paged.indices, paged.options)
    problem.poison_new_slots()

    options = {
        f"{name}_norm": guarded((1 + normal(spec.dim) / 4).to(norm_dtype or spec.dtype))
        for name in norms
    }
    if turned := spec.dim // 2 * 2 if turned is None else turned:
        # Unlike the keys' own numbers, so that a kernel cannot take one for the other.
        ends = zip(q_lens, kv_lens, strict=True)
        used = [key + 3 for q_len, kv_len in ends for key in range(kv_len - q_len, kv_len)]
        positions = torch.tensor(used + [-1] * (len(q) - len(used)), dtype=spec.index_dtype)
        table = rope_table(max(used, default=0) + 1, turned).to(spec.device, table_dtype)
        options |= {"positions": guarded(positions.to(spec.device)), "cos_sin": guarded(table)}
    return replace(problem, options=options | problem.options)
