"""Recognises the masks that the kernels can apply without an Sq x Sk tensor.

transformers describes a mask as a function of indices, which it composes from a few closures. Those
are told apart by their code. A function that is not known here gets a real mask, so a change in
transformers can cost time but not correctness.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock

from tilewright.integrations._spans import Spans

_UNUSED: Any = None
_AND = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(_UNUSED).__code__
_TWO_SIDED_WINDOW = stock.sliding_window_bidirectional_overlay(_UNUSED).__code__
_CHUNKS = stock.chunked_overlay(_UNUSED, _UNUSED).__code__
_PACKED = stock.packed_sequence_mask_function(_UNUSED).__code__
# Releases that have it apply a packed batch's other terms to position_ids, and not to indices.
_BY_POSITION = (
    stock.remap_positions_for_packed_sequence(_UNUSED, _UNUSED).__code__
    if hasattr(stock, "remap_positions_for_packed_sequence")
    else object()
)


@dataclass
class Pattern:
    """A band over the first `keys` keys, with at most one of `mask` and `spans`."""

    keys: int
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    mask: Tensor | None = None
    spans: Spans | None = None
    _starts: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def starts(self, step: int) -> tuple[Tensor, Tensor]:
        """The spans' cu_seqlens for requests `step` rows apart, worked out once for all layers."""
        assert self.spans is not None
        if torch.compiler.is_compiling():
            return self.spans.starts(self.spans.request * step)
        if step not in self._starts:
            self._starts[step] = self.spans.starts(self.spans.request * step)
        return self._starts[step]


def recognise(
    mask_function: Callable[..., Any],
    padding: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    device: torch.device | str,
) -> Pattern | None:
    """The offsets are the positions of the first query and key, and `padding` is by position."""
    pattern = Pattern(kv_length)
    groupings: list[Callable[[Tensor], Tensor]] = []
    if not _absorb(mask_function, pattern, groupings):
        return None

    # The kernels line up the last query with the last key, but a static cache has empty slots
    # after that key.
    own_keys = q_offset - kv_offset + q_length
    if pattern.causal and q_length <= own_keys <= kv_length:
        pattern.keys = own_keys
    elif pattern.causal or (own_keys != kv_length and (groupings or pattern.window != (-1, -1))):
        return None

    if padding is not None:
        if kv_offset or padding.shape != (batch_size, pattern.keys):
            padding = padding[:, kv_offset : kv_offset + pattern.keys].expand(batch_size, -1)
        if padding.all():
            padding = None
        elif not pattern.causal or (padding[:, :-1] > padding[:, 1:]).any():
            # Such padding has queries that still see keys, and some models use their output.
            pattern.mask = padding[:, None, None]
            return None if groupings else pattern
    if padding is not None or groupings:
        positions = torch.arange(kv_offset, kv_offset + pattern.keys, device=device)
        groups = [grouping(positions) for grouping in groupings]
        pattern.spans = _find_runs(groups, padding, batch_size, q_length)
    return pattern


def _captured(function: Callable[..., Any]) -> dict[str, Any]:
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _absorb(
    term: Callable[..., Any], pattern: Pattern, groupings: list[Callable[[Tensor], Tensor]]
) -> bool:
    """Adds a term if it is known. A grouping gives [B,keys] labels, which must match a query's."""
    code = getattr(term, "__code__", None)
    if term is stock.causal_mask_function:
        pattern.causal = True
    elif code is _AND:
        return all(_absorb(each, pattern, groupings) for each in _captured(term)["mask_functions"])
    elif code in (_WINDOW, _TWO_SIDED_WINDOW) and pattern.window == (-1, -1):
        size = _captured(term)["sliding_window"]
        pattern.window = (size - 1, -1) if code is _WINDOW else (size, size)
        return bool(size > 0)
    elif code is _CHUNKS:
        chunks = _captured(term)
        groupings.append(lambda at: (at - chunks["left_padding"][:, None]) // chunks["chunk_size"])
    elif code is _PACKED:
        groupings.append(lambda at: _captured(term)["packed_sequence_mask"][:, at])
    elif code is _BY_POSITION:
        # Positions rise by one within a text, so a band is the same band. Only groups move.
        inner: list[Callable[[Tensor], Tensor]] = []
        known = _absorb(_captured(term)["mask_function"], pattern, inner)
        groupings.extend(partial(_at, _captured(term)["position_ids"], each) for each in inner)
        return known
    else:
        return term is stock.bidirectional_mask_function
    return True


def _at(position_ids: Tensor, grouping: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    return grouping(position_ids[:, at])


def _find_runs(groups: list[Tensor], padding: Tensor | None, batch: int, queries: int) -> Spans:
    """The runs of keys with equal labels, less padding. The last keys are the queries' own."""
    labels = groups if padding is None else [*groups, padding]
    keys = labels[0].shape[1]
    edges = labels[0].new_zeros((batch, keys + 1), dtype=torch.bool)
    edges[:, 0] = edges[:, -1] = True
    for label in labels:
        edges[:, 1:-1] |= label[:, 1:] != label[:, :-1]
    ends = torch.stack((edges[:, :-1], edges[:, 1:]))
    _, request, key = (
        (ends if padding is None else ends & padding).nonzero().T.unflatten(1, (2, -1))
    )
    k_begin, k_end = key[0], key[1] + 1
    q_begin, q_end = (
        request[0] * queries + (edge - (keys - queries)).clamp(min=0) for edge in (k_begin, k_end)
    )
    return Spans(request[0], q_begin, q_end, k_begin, k_end)
