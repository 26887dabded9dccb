"""A kernel that only reads, to measure the bandwidth that a GPU's memory really gives."""

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

_BLOCK = 8192


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(values: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * block
    loaded = tl.load(values + start + tl.arange(0, block), eviction_policy="evict_first")
    tl.store(sums + tl.program_id(0), tl.sum(loaded))


def plain_read(values: torch.Tensor) -> torch.Tensor:
    """The sum of each block of a vector whose length is a multiple of the block's."""
    sums = values.new_empty(len(values) // _BLOCK)
    _sum_blocks[(len(sums),)](values, sums, block=_BLOCK, num_warps=8)
    return sums
