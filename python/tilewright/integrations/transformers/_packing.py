"""Keeps the texts of a packed batch apart, whatever else its mask hides.

A collator marks the texts by `position_ids` that restart at 0, or by their bounds, `cu_seq_lens_q`
and `cu_seq_lens_k`. Positions part the texts as the mask is made. The bounds, and positions that a
model shows only to its layers, part them in the attention layers.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers._mask import Recipe, combine, visible
from tilewright.integrations.transformers._pattern import Pattern


def mask_of_restarts(position_ids: Tensor, q_offset: int | Tensor, length: int) -> Tensor:
    """An `attention_mask` [B,length] for `make_mask`. Cached keys belong to the first text."""
    firsts = _firsts(position_ids == 0)
    firsts = torch.where(firsts > 0, firsts + q_offset, 0)
    query = torch.arange(length, device=firsts.device) - q_offset
    return firsts[:, query.clamp(0, firsts.shape[1] - 1)] + 1


def within_restarts(
    pattern: Pattern,
    mask: Tensor | None,
    position_ids: Tensor,
    sizes: tuple[int, int, int],
    biased: bool,
    dtype: torch.dtype,
) -> Pattern:
    """`pattern`, which is that of `mask` for a layer of (B, Sq, Sk), with the restarts added."""
    recipe: Recipe | None = getattr(mask, "recipe", None)
    if recipe is None or not recipe.unmasked or recipe.chunk:
        return pattern
    if position_ids.shape[1:] != (sizes[1],):
        return pattern
    if recipe.parted is None:
        if not is_tracing(position_ids) and position_ids[:, 1:].all():
            recipe.unmasked = False
            return pattern
        length = recipe.rule["kv_offset"] + recipe.sizes[2]
        texts = mask_of_restarts(position_ids.expand(sizes[0], -1), recipe.rule["q_offset"], length)
        recipe.parted = _with_firsts(recipe, texts - 1)
    if recipe.sizes != sizes:  # The model adds keys of its own, which may span the texts.
        return pattern
    if recipe.pattern is None:  # The model may have written to its mask.
        return replace(pattern, mask=combine(pattern.mask, recipe.parted.built(), dtype))
    return recipe.parted.pattern_for(sizes, biased)


def within_bounds(
    pattern: Pattern,
    mask: Tensor | None,
    bounds: tuple[Tensor, Tensor],
    sizes: tuple[int, int, int],
    biased: bool,
    dtype: torch.dtype,
) -> Pattern:
    """`pattern`, which is that of `mask` for a layer of (B, Sq, Sk), with the bounds added."""
    batch, queries, keys = sizes
    recipe: Recipe | None = getattr(mask, "recipe", None)
    if recipe is not None and recipe.sizes == sizes and (recipe.pattern or recipe.chunk):
        if recipe.parted is None:
            recipe.parted = _recipe_within(recipe, bounds)
        return recipe.parted.pattern_for(sizes, biased)

    if pattern.keys != queries:
        raise UnsupportedError(_other_keys(queries, keys))
    real = None
    if pattern.mask is not None:  # Only padding is hidden from itself.
        first_head = pattern.mask.expand(batch, -1, queries, queries)[:, 0]
        real = visible(first_head.diagonal(dim1=1, dim2=2))
    of_query, of_key = (_texts(each, batch, queries, real) for each in bounds)
    same = of_query[:, None, :, None] == of_key[:, None, None]
    return replace(pattern, mask=combine(pattern.mask, same, dtype))


def check_selection(
    chosen: Tensor, mask: Tensor | None, bounds: Tensor | None, position_ids: Tensor | None
) -> None:
    """Raises if sparse attention has chosen among other texts' keys, in place of a text's own."""
    batch, _, queries, keys = chosen.shape
    recipe: Recipe | None = getattr(mask, "recipe", None)
    if bounds is not None:
        begins = _begins(_texts(bounds, batch, queries, None))
    elif (
        (recipe is None or recipe.unmasked) and position_ids is not None and position_ids.dim() == 2
    ):
        begins = position_ids == 0
    else:  # A mask of ours has already parted the texts by their positions.
        return
    # A text's first query has one key to choose.
    seen = chosen if mask is None else chosen & visible(mask[..., :keys])
    require(
        (seen.sum(-1).amax(1) * begins)[:, 1:].amax() <= 1,
        "this model's sparse attention chose keys across the texts of a packed batch: pass both "
        "position_ids and cu_seq_lens_q and no attention_mask, or give each text a row",
    )


def require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise UnsupportedError(message)


def _recipe_within(recipe: Recipe, bounds: tuple[Tensor, Tensor]) -> Recipe:
    batch, queries, keys = recipe.sizes
    padding, past = recipe.rule["attention_mask"], recipe.rule["q_offset"]
    if isinstance(past, Tensor) or past or bounds[0].shape != bounds[1].shape:
        raise UnsupportedError(_other_keys(queries, keys))
    require((bounds[0] == bounds[1]).all(), "cu_seq_lens_q and cu_seq_lens_k must be equal")
    real = None if padding is None else padding[:, :queries].expand(batch, -1)
    firsts = _firsts(_begins(_texts(bounds[0], batch, queries, real)))
    firsts = pad(firsts, (0, keys - queries), value=queries)  # A static cache's empty slots.
    if recipe.firsts is not None:
        firsts = firsts.maximum(recipe.firsts)
    return _with_firsts(recipe, firsts)


def _with_firsts(recipe: Recipe, firsts: Tensor) -> Recipe:
    parted = Recipe(recipe.rule, recipe.dtype, recipe.chunk, firsts)
    if not is_tracing(firsts):
        parted.find_pattern()
    return parted


def _other_keys(queries: int, keys: int) -> str:
    return (
        f"cu_seq_lens_q and cu_seq_lens_k came with a mask over {queries} queries and {keys} keys, "
        "so the keys are not just the packed texts' own: give each text a row"
    )


def _texts(bounds: Tensor, batch: int, length: int, real: Tensor | None) -> Tensor:
    """Each token's text. Bounds count every token, unless they add up to just the `real` ones."""
    token = torch.arange(batch * length, device=bounds.device)
    if real is not None:
        counted = real.flatten().cumsum(0)
        token = torch.where(counted[-1] == bounds[-1], counted - 1, token)
    return torch.searchsorted(bounds.long(), token, right=True).view(batch, length)


def _begins(texts: Tensor) -> Tensor:
    return texts.diff(prepend=texts[:, :1]) != 0


def _firsts(begins: Tensor) -> Tensor:
    """For each token, the last at or before it that begins a text."""
    return (begins * torch.arange(begins.shape[1], device=begins.device)).cummax(1).values
