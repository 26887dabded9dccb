"""Random calls of `sparse_attention`, `write_sparse_cache` and `index_top_k`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from tilewright.stress.dice import BF16, E4M3, FLOATS, FP16, Dice
from tilewright.testing.memory import AWKWARD_LAYOUTS, guarded
from tilewright.testing.sparse import index_trial, sparse_trial, sparse_write_trial
from tilewright.testing.sparse_caches import FORMATS, cache_of
from tilewright.testing.trials import Trial


def _memory(dice: Dice, *usual: str) -> str:
    return dice.pick("contiguous", *usual) if dice.chance(0.85) else dice.pick(*AWKWARD_LAYOUTS)


def _cache(dice: Dice, keys: Tensor, layout: str | None) -> Tensor:
    memory = _memory(dice, "padded_pages", "padded_pages", "padded")
    return cache_of(keys, layout, memory, round_scales=dice.chance(0.5))


def _order(dice: Dice, count: int) -> Tensor:
    return dice.uniform((count,), 0, 1).argsort()


def _lists(dice: Dice, q: Tensor, layout: str | None, prefix: str = "") -> dict[str, Tensor]:
    """A cache that holds NaN wherever no list leads, and lists with holes and repeats."""
    page_size = dice.pick(1, 2, 64, dice.between(1, 70))
    slots = page_size * dice.between(1, 300 // page_size)
    width = dice.pick(
        0, 32, 128, dice.between(1, 100), dice.between(1, dice.sized(cpu=200, gpu=900))
    )
    indices = dice.uniform((len(q), width), 0, slots).long().clamp(max=slots - 1)
    indices[dice.uniform(indices.shape, 0, 1) < dice.pick(0, 0, 0.3, 0.98)] = dice.pick(-1, -7)
    lists = {}
    counted = indices >= 0
    if dice.chance(0.5) or not width:  # Some index must be there to be corrupted.
        lengths = dice.uniform((len(q),), 0, width + 1).long().clamp(max=width)
        beyond = torch.arange(width, device=q.device) >= lengths[:, None]
        counted &= ~beyond
        indices[beyond] = dice.pick(0, 2**31 - 1)
        lists["lengths"] = guarded(lengths.to(dice.index_dtype()))

    keys = q.new_full((slots, q.shape[2]), math.nan)
    keys[indices[counted]] = dice.normal(keys.shape, q.dtype)[indices[counted]]
    lists["cache"] = _cache(dice, keys.unflatten(0, (-1, page_size)), layout)
    lists["indices"] = guarded(indices.to(dice.index_dtype()), _memory(dice))
    return {prefix + name: tensor for name, tensor in lists.items()}


def sparse_attention(dice: Dice) -> Trial:
    layout = dice.pick(None, None, None, "v3.2", "v3.2", "v4", "v4", "indexer")
    dtype = dice.pick(FP16, BF16) if layout else dice.pick(BF16, *FLOATS)
    dim = dice.pick(576, 512, 8 * dice.between(1, 72), dice.between(1, 576))
    dim = FORMATS[layout].dim if layout else dim
    heads = dice.pick(1, 16, dice.between(1, 40), dice.sized(cpu=50, gpu=128))
    queries = dice.between(1, dice.sized(cpu=3, gpu=dice.pick(3, 40)))
    q = dice.normal((queries, heads, dim), dtype) * dice.pick(1, 1, 4)

    options: dict[str, Any] = {"layout": layout, **_lists(dice, q, layout)}
    if dice.chance(0.4):
        options |= _lists(dice, q, layout, "extra_")
    if dice.chance(0.3):
        options["value_dim"] = dice.between(1, min(dim, 512))
    if dice.chance(0.3):
        options["scale"] = dice.pick(0.0, -0.05, 0.1)
    if dice.chance(0.5):
        options["sinks"] = guarded(dice.normal((heads,), dice.pick(*FLOATS)) * 4)
    options |= {"batch_invariant": dice.chance(0.3), "return_max_logits": dice.chance(0.3)}
    q = guarded(q, _memory(dice, "transposed", "padded"))
    return sparse_trial(q, out_layout=_memory(dice, "transposed", "padded"), **options)


def write_sparse_cache(dice: Dice) -> Trial:
    layout = dice.pick(None, *FORMATS)
    dim = FORMATS[layout].dim if layout else dice.pick(128, 576, dice.between(1, 576))
    pages, page_size = dice.between(1, 5), dice.pick(1, 64, dice.between(1, 20))
    slots = _order(dice, pages * page_size)[: dice.between(1, 60)]
    slots[dice.uniform(slots.shape, 0, 1) < 0.2] = -1
    sizes = dice.uniform((len(slots), 1), -8, 7).exp()
    kv = (dice.normal((len(slots), dim)) * sizes).to(dice.pick(*FLOATS))
    empty = torch.zeros(pages, page_size, dim, device=dice.device).to(dice.pick(*FLOATS, E4M3))
    cache = _cache(dice, empty, layout)
    slots = guarded(slots.to(dice.index_dtype()))
    return sparse_write_trial(guarded(kv, _memory(dice, "pitched")), cache, slots, layout)


def index_top_k(dice: Dice) -> Trial:
    layout, dtype = dice.pick(None, "indexer"), dice.pick(FP16, BF16, BF16, E4M3, E4M3, *FLOATS)
    dim = 128 if layout or dice.chance(0.8) else dice.between(1, 128)
    heads = dice.pick(1, 32, 64, dice.between(1, 128))
    page_size = dice.pick(4, 64, 64, dice.between(1, 70))
    columns = dice.between(1, dice.sized(cpu=400, gpu=dice.pick(400, 9000)) // page_size)
    counts = [dice.between(0, 3) for _ in range(dice.between(1, 4))]
    starts = list(itertools.accumulate(counts, initial=dice.pick(0, 0, 1)))
    queries = starts[-1] + dice.pick(0, 1)

    # A small pool repeats its pages, and so is full of ties.
    pages = dice.pick(2, columns * len(counts))
    table = (_order(dice, columns * len(counts)) % pages).view(len(counts), columns)
    cache = _cache(dice, dice.normal((pages, page_size, dim), dtype), layout)
    visible = dice.uniform((queries,), 0, 1.2 * columns * page_size).clamp(max=columns * page_size)
    return index_trial(
        guarded(dice.normal((queries, heads, dim), dtype), _memory(dice, "transposed", "padded")),
        cache,
        guarded(dice.normal((queries, heads), dice.pick(*FLOATS)), _memory(dice)),
        guarded(torch.tensor(starts, dtype=dice.index_dtype(), device=dice.device)),
        guarded(visible.to(dice.index_dtype())),
        guarded(table.to(dice.index_dtype()), _memory(dice)),
        top_k=dice.pick(1, 64, dice.between(1, 300), dice.between(1, columns * page_size)),
        layout=layout,
        out_layout=_memory(dice, "pitched"),
    )


INDEXED = DRAWS = (sparse_attention, write_sparse_cache, index_top_k)
