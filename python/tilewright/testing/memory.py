"""Tensors in poisoned memory, so that a stray read or write, or a missing write, shows.

The poison is the byte 0xFF, which is NaN in every float type and -1 in every integer type.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

POISON = 0xFF
GUARD_BYTES = 4096

# These keep rows dense and aligned, as the fast paths need. "transposed" stores heads and rows in
# the other order, and "padded" leaves a gap after every row, head and request.
ALIGNED_LAYOUTS = ("contiguous", "transposed", "padded")
# The first starts one element late, and the second has one spare element after each row.
AWKWARD_LAYOUTS = ("misaligned", "odd_rows", "every_other_column", "column_major")
# A matrix of any size whose rows, or columns, are dense and aligned, with a gap after each.
PITCHED_LAYOUTS = ("pitched", "pitched_columns")
LAYOUTS = ALIGNED_LAYOUTS + AWKWARD_LAYOUTS + PITCHED_LAYOUTS

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which compare exactly and which every torch operator takes."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def poisoned(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, layout: str = "contiguous"
) -> torch.Tensor:
    """A tensor of poison, with more poison before it, after it and in its gaps."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}, not one of {LAYOUTS}")
    order, extents = list(range(len(shape))), list(shape)
    if layout == "transposed":
        order[-3], order[-2] = order[-2], order[-3]
    elif layout in ("column_major", "pitched_columns"):
        order[-2], order[-1] = order[-1], order[-2]
    elif layout == "padded":
        extents = [*(extent + 1 for extent in shape[:-1]), shape[-1] + 16]
    elif layout == "odd_rows":
        extents[-1] += 1
    if layout in PITCHED_LAYOUTS:
        extents[order[-1]] += 16 - extents[order[-1]] % 16

    strides = [0] * len(shape)
    span = 2 if layout == "every_other_column" else 1
    for dimension in reversed(order):
        strides[dimension] = span
        span *= max(extents[dimension], 1)
    size = span * dtype.itemsize + 2 * GUARD_BYTES
    memory = torch.full((size,), POISON, dtype=torch.uint8, device=device)
    start = GUARD_BYTES // dtype.itemsize + (layout == "misaligned")
    return memory.view(dtype).as_strided(tuple(shape), strides, start)


def guarded(values: torch.Tensor, layout: str = "contiguous") -> torch.Tensor:
    """A copy that has poison all around it."""
    tensor = poisoned(values.shape, values.dtype, values.device, layout)
    bits(tensor).copy_(bits(values))
    return tensor


def guards_intact(*views: torch.Tensor) -> bool:
    """Whether there is still only poison around these views of one `poisoned` tensor."""
    memory = views[0].new_empty(0, dtype=torch.uint8).set_(views[0].untyped_storage()).clone()
    for view in views:
        elements = memory.view(_INTEGERS[view.element_size()])
        elements.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(-1)
    return bool((memory == POISON).all())


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Poisons what a call allocates: its output, its LSE and its workspace.

    In its deterministic mode, torch fills new float tensors with NaN and new bytes with 0xFF.
    """
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
