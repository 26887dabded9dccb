"""Moves 4-bit codes between the layouts of checkpoints and that of the kernels.

This is done once, as a model loads, with torch's integer operators on whichever device has the
weights. src/ops/gemm/packed/pack.cpp makes the same bytes, and docs/kernels/weights.md draws them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 32
"""A packed row is made of whole chunks of this many codes."""

_SLICE = 2**23
"""The codes that are moved at a time. Temporary tensors take a few bytes for each."""

Reader = Callable[[tuple[int, ...], slice], Tensor]
"""Gives some rows of one matrix, as uint8 [rows, K] with a code in each byte."""


def slices(shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], slice]]:
    """Cuts [N, K] or [E, N, K] into each matrix's index, and runs of rows that start at a word."""
    *experts, n, k = shape
    step = 8 * max(_SLICE // (8 * max(k, 1)), 1)
    for expert in itertools.product(*map(range, experts)):
        for first in range(0, n if k else 0, step):
            yield expert, slice(first, min(first + step, n))


def nibbles(tensor: Tensor) -> Tensor:
    """Those of integers, lowest first, along the last dimension."""
    # `contiguous` would leave a lone element its stride, which `view` refuses.
    octets = tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    count = 2 * tensor.element_size() * tensor.shape[-1]
    return torch.stack((octets & 15, octets >> 4), dim=-1).view(*tensor.shape[:-1], count)


def awq_nibbles(words: Tensor) -> Tensor:
    """A word of AWQ's has the even columns in its lower half, and the odd ones in its upper."""
    return nibbles(words).view(*words.shape, 2, 4).mT.flatten(-3)


def pack(read: Reader, shape: Sequence[int], order: Tensor | None, device: torch.device) -> Tensor:
    """The packed codes of weights [N, K] or [E, N, K], with their columns in `order`."""
    *rows, k = shape
    chunks = -(-k // CHUNK)
    packed = torch.empty(*rows, chunks * CHUNK // 2, dtype=torch.uint8, device=device)
    for expert, run in () if packed.is_meta else slices(shape):
        codes = read(expert, run)
        if order is not None:
            codes = codes.index_select(1, order[expert] if order.dim() == 2 else order)
        # In a chunk, k = 8 j + 2 t + i goes to word t, as nibble 4 i + j.
        codes = pad(codes, (0, -k % CHUNK)).reshape(-1, 2, 2, CHUNK // 4)
        octets = codes[:, :, 0] | (codes[:, :, 1] << 4)
        packed[expert][run].view(-1, CHUNK // 4, 2).copy_(octets.mT)
    return packed


def unpack(packed: Tensor, k: int) -> Tensor:
    """From packed rows, uint8 [rows, K] with a code in each byte."""
    codes = nibbles(packed).view(len(packed), -1, CHUNK // 4, 4)
    return codes.mT.flatten(1)[:, :k]
