"""The outputs of a call on fake tensors, whose sizes may be symbols.

The library says which input each size comes from. src/python/reader.cpp makes real outputs by the
same rules.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from tilewright import _layouts
from tilewright._declaration import Operation
from tilewright._parameters import Given


def layouts(operation: Operation, given: Given) -> list[tuple[list[Any], list[int], torch.dtype]]:
    """Each new output's shape, its axes from the outermost in memory, and its type."""
    found = []
    # A layout asks only whether a size is 1, and torch traces anew when that changes.
    values = _layouts.describe((given[name] for name in operation.parameters), unknown=2)
    for dtype, extents, like in operation.native.output_layouts(*values):
        shape = [
            count if name is None else _blocks(given[name].shape[axis], per)
            for name, axis, per, count in extents
        ]
        found.append((shape, _order_of(given[like]) if like else list(range(len(shape))), dtype))
    return found


def _blocks(size: Any, per: int) -> Any:
    return (size + per - 1) // per if per > 0 else torch.sym_min(size, 1)


def _order_of(tensor: Tensor) -> list[int]:
    from torch.fx.experimental.symbolic_shapes import guard_or_false as known  # It loads SymPy.

    # A dimension that is broadcast, or has one element, says nothing about order: it stays put.
    order, sizes, strides = list(range(tensor.dim())), tensor.shape, tensor.stride()
    places = [axis for axis in order if not (known(sizes[axis] <= 1) or known(strides[axis] == 0))]
    for outer, inner in itertools.combinations(places, 2):
        a, b = strides[order[outer]], strides[order[inner]]
        # A stride that depends on data may not compare, but none is finer than 1.
        if known(a < b) or (known(a == 1) and not known(b == 1)):
            order[outer], order[inner] = order[inner], order[outer]
    return order
