"""Describes tensors to the library without touching their memory, which they need not have."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tilewright._weights import PackedWeights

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


def describe(values: Iterable[Any], unknown: int | None = None) -> list[Any]:
    """The values, with a Layout in place of each tensor.

    Operators may ask how a tensor is aligned and whether it is a view of another. A tensor with
    no memory answers as it would if its storage were allocated now. A symbol counts as its value in
    the traced call, or as `unknown` if it depends on data.
    """
    starts: dict[int, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(plain, value))
        if isinstance(value, PackedWeights):
            return replace(value.map(plain), k=plain(value.k))
        if isinstance(value, torch.SymInt):  # `int` would tie the graph to this value.
            return value.node.hint if value.node.has_hint() else unknown or int(value)
        if not isinstance(value, Tensor):
            return value
        if has_memory(value):
            address = value.data_ptr()
        else:
            start = starts.setdefault(value.untyped_storage()._cdata, (len(starts) + 1) * _SPACING)
            address = start + plain(value.storage_offset()) * value.element_size()
        gpu = (value.device.index or 0) if value.is_cuda else -1
        return Layout(address, value.dtype, gpu, plain(value.shape), plain(value.stride()))

    return [plain(value) for value in values]
