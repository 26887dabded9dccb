"""Describes tensors to the library without touching their memory, which they need not have."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

# Storages with no memory get addresses this far apart, as if each were a new allocation.
_SPACING = 2**56


class Layout(NamedTuple):
    """src/python/reader.cpp reads these fields in order."""

    address: int
    dtype: torch.dtype
    gpu: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def has_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and not is_fake(tensor) and not torch._is_functional_tensor(tensor)


def _example(size: Any) -> int:
    """A symbol counts as its value in the traced call. `int` would tie the graph to that value."""
    return int(size.node.hint if isinstance(size, torch.SymInt) and size.node.has_hint() else size)


def describe(values: Iterable[Any]) -> list[Any]:
    """The values, with a Layout in place of each tensor.

    Operators may ask how a tensor is aligned and whether it is a view of another. A tensor with
    no memory answers as it would if its storage were allocated now.
    """
    starts: dict[int, int] = {}

    def layout(tensor: Tensor) -> Layout:
        if has_memory(tensor):
            address = tensor.data_ptr()
        else:
            storage = tensor.untyped_storage()._cdata
            start = starts.setdefault(storage, (len(starts) + 1) * _SPACING)
            address = start + _example(tensor.storage_offset()) * tensor.element_size()
        gpu = (tensor.device.index or 0) if tensor.is_cuda else -1
        shape, strides = (tuple(map(_example, x)) for x in (tensor.shape, tensor.stride()))
        return Layout(address, tensor.dtype, gpu, shape, strides)

    return [layout(value) if isinstance(value, Tensor) else value for value in values]
